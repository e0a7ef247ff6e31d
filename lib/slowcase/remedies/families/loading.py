"""Loading data: more workers, and copies to the GPU that the host does not wait for."""

import ast
import os

from slowcase.explaining import kinds
from slowcase.hosting.inventory import Call
from slowcase.remedies.editing.draft import Draft
from slowcase.remedies.families import common
from slowcase.remedies.remedy import Remedy, Situation

MOST_WORKERS = 12


def _loaders(draft: Draft) -> list[Call]:
    """Return the calls that made a DataLoader which the steps read."""
    return [call for call in draft.inventory.making("torch.DataLoader") if call.settings["is_read"]]


def _can_keep_its_workers(draft: Draft, loader: Call) -> bool:
    """Say whether it serves training, and no loop changes its dataset, which lasting workers would miss."""
    call, tree = draft.call_at(loader.site), draft.sources[loader.site.path].tree
    if not (call and call.args and any(line.runs_backward for line in draft.inventory.lines)):
        return False
    names = {"dataset", "set_epoch", *_names_in(call.args[0])} - {"self"}
    bodies = [each for loop in ast.walk(tree) if isinstance(loop, ast.For | ast.While) for each in loop.body]
    changes = [
        node
        for statement in bodies
        for node in ast.walk(statement)
        if isinstance(node, ast.Expr) or isinstance(getattr(node, "ctx", None), ast.Store)
    ]
    has_hooks = any(
        "epoch_start" in name or "epoch_end" in name for name in draft.sources[loader.site.path].names
    )
    return not has_hooks and all(names.isdisjoint(_names_in(node)) for node in changes)


def _names_in(node: ast.AST) -> set[str]:
    return {getattr(each, "id", getattr(each, "attr", "self")) for each in ast.walk(node)}


def _add_workers(draft: Draft) -> None:
    workers = min(MOST_WORKERS, max(2, 3 * len(os.sched_getaffinity(0)) // 4))
    for call in _loaders(draft):
        # Each worker would read all of a stream, unless the dataset shares it out itself.
        if call.settings["num_workers"] < workers and not call.settings["is_a_stream"]:
            draft.set_keyword(call.site, "num_workers", str(workers))
            if _can_keep_its_workers(draft, call):
                draft.set_keyword(call.site, "persistent_workers", "True")
    for call in draft.inventory.making(common.TRAINING_ARGUMENTS):
        if call.settings["dataloader_num_workers"] < workers and not draft.inventory.reads_a_stream:
            draft.set_keyword(call.site, "dataloader_num_workers", str(workers))


def _pin(draft: Draft) -> None:
    loaders = _loaders(draft)
    for call in loaders:
        if not call.settings["pin_memory"]:
            draft.set_keyword(call.site, "pin_memory", "True")
    for upload in draft.inventory.uploads:
        # A pinned buffer of the user's own could be filled again while its copy is still waiting.
        is_safe = not upload.is_pinned or any(call.settings["pin_memory"] for call in loaders)
        if is_safe and draft.name_called_at(upload.site) in ("to", "cuda") and upload.is_of_a_tensor:
            draft.set_keyword(upload.site, "non_blocking", "True")


def _waits_for_copies(situation: Situation) -> bool:
    copies = situation.loading_share > 0 or kinds.PAGEABLE_COPIES in situation.kinds
    return copies and common.has_an_idle_gpu(situation)


WORKERS = Remedy(
    "DataLoader workers",
    applies=lambda situation: situation.loading_share >= common.NOTICEABLY_IDLE,
    addresses=common.about(kinds.HOST_CODE),
    edit=_add_workers,
)
PINNING = Remedy(
    "non-blocking copies",
    applies=_waits_for_copies,
    addresses=common.about(kinds.PAGEABLE_COPIES),
    edit=_pin,
)
