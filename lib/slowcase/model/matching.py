"""Tell which kernel of one run does the job of which kernel of another."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from slowcase.model.trace import short_name

Item = TypeVar("Item")


def stem(name: str) -> str:
    """Return a kernel's name without its namespaces, template arguments and parameters."""
    return re.split(r"[<(]", short_name(name))[0]


def _grouped(
    items: Sequence[Item], left: Iterable[int], key: Callable[[Item], Hashable]
) -> dict[Hashable, list[int]]:
    groups = defaultdict(list)
    for index in left:
        groups[key(items[index])].append(index)
    return groups


def matched(
    old: Sequence[Item],
    new: Sequence[Item],
    keys: Iterable[Callable[[Item], Hashable]],
    breaks_ties_by_order: bool = False,
) -> list[tuple[Item | None, Item | None]]:
    """Pair the items that agree in a key. Each key is tried on what the keys before it have left.

    Items that share a key with others on their own side stay unpaired, unless ties are broken by order.
    The pairs are in the order of `old`. An item with no partner is paired with None.
    """
    partners: dict[int, int] = {}
    for key in keys:
        taken = set(partners.values())
        old_groups = _grouped(old, (index for index in range(len(old)) if index not in partners), key)
        new_groups = _grouped(new, (index for index in range(len(new)) if index not in taken), key)
        for value, ours in old_groups.items():
            theirs = new_groups.get(value, [])
            if breaks_ties_by_order or len(ours) == len(theirs) == 1:
                partners.update(zip(ours, theirs, strict=False))
    taken = set(partners.values())
    pairs: list[tuple[Item | None, Item | None]] = [
        (item, new[partners[index]] if index in partners else None) for index, item in enumerate(old)
    ]
    return pairs + [(None, item) for index, item in enumerate(new) if index not in taken]
