"""Another back end for `scaled_dot_product_attention`."""

from collections.abc import Callable

from slowcase.explaining import kinds
from slowcase.remedies.editing import liveness
from slowcase.remedies.editing.draft import Draft
from slowcase.remedies.families import common
from slowcase.remedies.remedy import Remedy, Situation
from slowcase.tracing import work

BACK_ENDS = {"cudnn": "CUDNN_ATTENTION", "flash": "FLASH_ATTENTION", "efficient": "EFFICIENT_ATTENTION"}
CHOOSING = "torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.{})"


def _uses(situation: Situation, back_end: str) -> bool:
    return any(f"_{back_end}_attention" in name for name in situation.operators)


def _prefer_cudnn(draft: Draft) -> None:
    for call in draft.inventory.calls:
        if call.is_in_the_step and draft.name_called_at(call.site) == "scaled_dot_product_attention":
            statement = liveness.path_to(call.site.line, draft.sources[call.site.path].tree)[-1]
            draft.wrap(call.site.path, statement, statement, f"with {CHOOSING.format(BACK_ENDS['cudnn'])}:")


def _avoid_cudnn(draft: Draft) -> None:
    draft.add_setup("torch.backends.cuda.enable_cudnn_sdp(False)")


def _back_end(name: str, edit: Callable[[Draft], None] | None, replaces: str) -> Remedy:
    """Return the remedy for one back end. A script gets it only if it uses the one it `replaces`."""

    def applies(situation: Situation) -> bool:
        is_worth_it = _uses(situation, replaces) or not situation.is_a_script
        return (
            situation.on_gpu
            and work.ATTENTION in situation.families
            and is_worth_it
            and not _uses(situation, name)
        )

    return Remedy(
        f"{name} attention",
        f"step = {CHOOSING.format(BACK_ENDS[name])}(step)",
        applies,
        common.about(kinds.FAR_FROM_ITS_CEILING, family=work.ATTENTION),
        group="attention",
        order=common.BACK_END_CHOICES,
        edit=edit,
    )


def _fuse_hugging_faces(draft: Draft) -> None:
    for call in draft.inventory.calls:
        if draft.keyword_at(call.site, "attn_implementation") == "'eager'":
            draft.set_keyword(call.site, "attn_implementation", '"sdpa"')


CUDNN = _back_end("cudnn", _prefer_cudnn, replaces="flash")
FLASH = _back_end("flash", _avoid_cudnn, replaces="cudnn")
EFFICIENT = _back_end("efficient", None, replaces="")
FUSED = Remedy("fused attention", addresses=common.about(kinds.UNFUSED_ATTENTION), edit=_fuse_hugging_faces)
