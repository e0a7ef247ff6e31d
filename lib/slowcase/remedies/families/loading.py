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
    """Say whether it serves training, and nothing changes its dataset, which lasting workers would miss."""
    call = draft.call_at(loader.site)
    if not (call and call.args and any(line.runs_backward for line in draft.inventory.lines)):
        return False
    names = {"dataset", "set_epoch", *_names_in(call.args[0]), *loader.settings["dataset_attributes"].split()}
    repeated = (
        node
        for holder in draft.all_nodes()
        if isinstance(holder, ast.For | ast.While | ast.FunctionDef)
        and getattr(holder, "name", "") != "__init__"
        for node in ast.walk(holder)
    )
    return all(
        names.isdisjoint(_names_in(node) - {"self"}) for node in repeated if _may_change_an_object(node)
    )


def _may_change_an_object(node: ast.AST) -> bool:
    is_a_store = isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)
    return is_a_store or isinstance(node, ast.Expr)


def _names_in(node: ast.AST) -> set[str]:
    return {getattr(each, "id", getattr(each, "attr", "self")) for each in ast.walk(node)}


def _add_workers(draft: Draft) -> None:
    workers = min(MOST_WORKERS, max(2, 3 * len(os.sched_getaffinity(0)) // 4))
    for call in _loaders(draft):
        if call.settings["num_workers"] < workers and call.settings["can_be_shared"]:
            draft.set_keyword(call.site, "num_workers", str(workers))
            if _can_keep_its_workers(draft, call):
                draft.set_keyword(call.site, "persistent_workers", "True")
    for call in draft.inventory.making(common.TRAINING_ARGUMENTS):
        if call.settings["dataloader_num_workers"] < workers and draft.inventory.datasets_can_be_shared:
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
