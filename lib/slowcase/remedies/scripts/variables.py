"""Find the variables that hold a loop's results, and record their values."""

import ast
import re
import zlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from slowcase.hosting import loops
from slowcase.racing.checking import accuracy, precision
from slowcase.racing.staging import arrays
from slowcase.remedies.editing import liveness
from slowcase.remedies.editing.calls import called_names
from slowcase.remedies.editing.liveness import Liveness, reads, writes
from slowcase.remedies.trajectories import OTHER_SUMS, OUTPUT, Part, part_of

CLOCKS = re.compile(r"time|clock|perf_counter|monotonic|now|memory")  # in the name of a function
MOST_ITEMS = 4096  # of a container, counted from its end
MOST_DEPTH = 4
MOST_JOINED = 1 << 22  # elements, that are compared alike however they are split into tensors
MOST_READ = 1 << 24  # elements of a variable that the loop never assigns, and so may be its whole dataset


class Role(Enum):
    """What a loop does with a variable."""

    KEPT = auto()  # it assigns it, for the next turn or for what follows the loop
    RESULT = auto()  # it assigns it, and hands it on or does nothing more with it
    WORKING = auto()  # it assigns it only for its later statements
    READ = auto()  # it never assigns it, but may change it in place


class Variable(NamedTuple):
    """A variable's value at the end of a turn."""

    role: Role
    part: Part
    has_arrays: bool  # of floats, and not just single numbers


class Roles(NamedTuple):
    """The variables of one loop."""

    by_name: dict[str, Role]
    clocked: set[str]  # which may be computed from a clock


def _clocked(scope: liveness.Scope) -> set[str]:
    statements = [node for node in ast.walk(scope) if isinstance(node, ast.Assign | ast.AugAssign | ast.Expr)]
    clocked: set[str] = set()
    for statement in [*statements, *statements, *statements]:  # since a loop carries values backwards
        calls = [node.func for node in ast.walk(statement) if isinstance(node, ast.Call)]
        if reads(statement) & clocked or any(map(CLOCKS.search, called_names(statement))):
            appended = [
                call.value for call in calls if isinstance(call, ast.Attribute) and call.attr == "append"
            ]
            clocked |= writes(statement) | reads(*appended)
    return clocked


def _is_set_outside(name: str, block: Sequence[ast.stmt]) -> bool:
    """Say whether a statement of the block assigns the variable, other than in a loop."""
    return any(
        any(_is_set_outside(name, inner) for inner in liveness.blocks_of(statement))
        if liveness.blocks_of(statement)
        else name in writes(statement)
        for statement in block
        if not isinstance(statement, liveness.Loop)
    )


def roles_in(loop: liveness.Loop, scope: liveness.Scope) -> Roles:
    """Say what the loop does with each variable that it names, other than those that it counts or fetches."""
    lives = Liveness(scope)
    inside = [node for statement in loop.body for node in ast.walk(statement)]
    targets = writes(*(node.target for node in (loop, *inside) if isinstance(node, ast.For)))
    written = writes(*loop.body) - targets
    handed_on = reads(*(node for node in inside if isinstance(node, ast.Expr | ast.Return)))
    stored = reads(*(node for node in inside if isinstance(node, ast.Assign) and not writes(node)))
    never_read = written - reads(*loop.body)
    kept = written & (lives.after[loop.body[-1]] | lives.shared)
    # What an inner loop leaves behind is of its last turn alone, whichever that is.
    inner_loops = [node for node in inside if isinstance(node, liveness.Loop)]
    passing = writes(*inner_loops) - kept - {name for name in written if _is_set_outside(name, loop.body)}
    roles = dict.fromkeys(sorted(reads(*loop.body) - targets - written), Role.READ)
    roles |= dict.fromkeys(sorted(written - passing), Role.WORKING)
    roles |= dict.fromkeys(sorted((written - passing) & (handed_on | stored | never_read)), Role.RESULT)
    roles |= dict.fromkeys(sorted(kept), Role.KEPT)
    return Roles(roles, _clocked(scope))


@cache
def _roles_at(place: loops.Place) -> Roles:
    module = ast.parse(Path(place.path).read_bytes())
    path = liveness.path_to(place.first_line, module)
    loop = next(node for node in path if isinstance(node, liveness.Loop) and node.lineno == place.first_line)
    return roles_in(loop, liveness.scope_of(module, path))


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    """Yield the arrays and numbers in a value. Text counts as a number that stands for it."""
    if isinstance(value, str):
        yield zlib.crc32(value.encode(errors="replace"))
    elif isinstance(value, bool | int | float | np.number | np.bool_):
        yield float(value) if isinstance(value, float | np.floating) else int(value) % (1 << 53)
    elif isinstance(value, np.ndarray | torch.Tensor):
        is_numeric = isinstance(value, torch.Tensor) or value.dtype.kind in "biuf"
        if is_numeric and arrays.is_dense(value):
            yield arrays.values_of(value).detach()
    elif isinstance(value, Mapping | list | tuple | deque) and depth < MOST_DEPTH:
        items = list(value.values()) if isinstance(value, Mapping) else list(value)
        for item in items[-MOST_ITEMS:]:
            yield from _leaves(item, depth + 1)


def _joined(leaves: list[Any]) -> Part:
    """Return one part for all the leaves, so that a list of numbers equals a tensor of them."""
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if len(leaves) == len(tensors) == 1:
        return part_of(OUTPUT, tensors[0].reshape(-1))
    is_large = sum(tensor.numel() for tensor in tensors) > MOST_JOINED
    pieces = []
    for leaf in leaves:
        if not isinstance(leaf, torch.Tensor):
            pieces.append(np.array([leaf], dtype=np.float64))
        elif is_large or leaf.is_complex():
            pieces.append(part_of(OUTPUT, leaf, OTHER_SUMS).sums.numpy())
        else:
            pieces.append(leaf.reshape(-1).to("cpu", torch.float64).numpy())
    of_floats = precision.FP32 if any(isinstance(leaf, float) for leaf in leaves) else 0
    return part_of(OUTPUT, np.concatenate(pieces))._replace(
        epsilon=max(of_floats, precision.coarsest(tensors))
    )


def _variable(role: Role, value: Any, is_clocked: bool) -> Variable | None:
    leaves = list(_leaves(value))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    is_too_large = role is Role.READ and sum(tensor.numel() for tensor in tensors) > MOST_READ
    if not leaves or is_too_large or (is_clocked and not tensors):
        return None
    has_arrays = any(tensor.is_floating_point() and tensor.numel() >= accuracy.FEW for tensor in tensors)
    return Variable(role, _joined(leaves), has_arrays)


def of_loop(place: loops.Place) -> dict[str, Variable]:
    """Return the variables of a loop that is at the end of a turn, and the values of its bare calls."""
    frame = place.running_frame()
    if not frame:
        return {}
    roles, values = _roles_at(place), {**frame.f_globals, **frame.f_locals}
    variables = {
        name: _variable(role, values[name], name in roles.clocked)
        for name, role in roles.by_name.items()
        if name in values
    }
    kept = [value for name, value in values.items() if name.startswith(loops.KEPT_VALUE)]
    with_tensors = [value for value in kept if any(map(torch.is_tensor, _leaves(value)))]
    for number, value in enumerate(with_tensors, 1):
        variables[f"the result of call {number}"] = _variable(Role.RESULT, value, is_clocked=False)
    return {name: variable for name, variable in variables.items() if variable}
