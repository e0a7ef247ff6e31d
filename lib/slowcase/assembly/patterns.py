"""What a counting copy's log says of a launch: sectors, bank conflicts, idle lanes and hot addresses."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from slowcase.assembly.instrumenting import IS_LOCAL, IS_SHARED, Copy, Site

SECTOR, PASS_BYTES, BANKS, WARP = 32, 128, 32, 32
ADDRESS = IS_LOCAL - 1


class Request(NamedTuple):
    """One warp's access."""

    space: str
    lanes: dict[int, int]  # addresses
    block: int
    share: float  # of its site's requests, that it stands for


def _requests(site: Site, log: np.ndarray, bits: int) -> Iterator[Request]:
    rows = np.flatnonzero(log.any(axis=1)).tolist()
    weights = [1 << max(0, (row >> bits) - 1) for row in rows]
    total = sum(weights)
    for words, weight in zip(log[rows].tolist(), weights, strict=True):
        mark = max(words)
        space = site.space or ("shared" if mark & IS_SHARED else "global")
        lanes = {lane: word & ADDRESS for lane, word in enumerate(words[: site.lanes]) if word}
        if lanes and not mark & IS_LOCAL:
            yield Request(space, lanes, mark >> 56, weight / total)


def sectors(addresses: list[int], width: int) -> tuple[int, int]:
    """The sectors that a request touches, and those that its bytes would fill."""
    return len({address // SECTOR for address in addresses}), -(-len(set(addresses)) * width // SECTOR)


def wavefronts(lanes: dict[int, int], width: int, is_atomic: bool = False) -> tuple[int, int]:
    """The passes that shared memory makes, and the fewest it could. A pass serves 128 bytes of the lanes.

    Lanes that read one word share it. Atomics on one word take turns.
    """
    groups = defaultdict(list)
    for lane, address in lanes.items():
        groups[lane // min(WARP, PASS_BYTES // width)].append(address // 4)
    ways = [
        Counter(word % BANKS for word in (words if is_atomic else set(words))) for words in groups.values()
    ]
    return sum(max(by_bank.values()) for by_bank in ways), len(groups)


class Tally:
    def __init__(self, scale: float) -> None:
        self._scale = scale
        self._by_line: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        self._hits: dict[int, dict[int, float]] = defaultdict(
            lambda: defaultdict(float)
        )  # by address and block
        self._seen = Counter[int]()
        self._atomics_at: dict[int, int] = {}

    def _add(self, name: str, line: int, amount: float) -> None:
        self._by_line[name][line] += self._scale * amount

    def stretch(self, site: Site, warps: int, lanes: int, warp_size: float) -> None:
        for (kind, line), count in site.mix.items():
            self._add("instructions", line, count * warps)
            self._add("idle_instructions", line, count * max(0, warps - lanes / warp_size))
            if kind:
                self._add(kind.replace(" ", "_") + "s", line, count * warps)

    def access(self, site: Site, request: Request, warps: float) -> None:
        addresses = list(request.lanes.values())
        if request.space == "shared":
            made, least = wavefronts(request.lanes, site.width, site.kind == "atomic")
            name = "shared_atomic" if site.kind == "atomic" else "shared"
            self._add(f"{name}_passes", site.line, warps * least)
            self._add(f"{name}_conflicts", site.line, warps * (made - least))
        elif site.kind == "atomic":
            self._add("atomics", site.line, warps * len(addresses))
            self._add("repeated_atomics", site.line, warps * (len(addresses) - len(set(addresses))))
            self._seen.update(addresses)
            for address in addresses:
                self._hits[address][request.block] += warps
                self._atomics_at[address] = site.line
        else:
            touched, needed = sectors(addresses, site.width)
            self._add(f"{site.kind}_requests", site.line, warps)
            self._add(f"{site.kind}_sectors", site.line, warps * touched)
            self._add(f"{site.kind}_waste", site.line, warps * max(0, touched - needed))

    def _hottest(self) -> tuple[float, int]:
        """Only an address that many blocks hit is hit by those that did not run. A few hits are chance."""
        hits = [
            (sum(by_block.values()) * (self._scale if len(by_block) > 2 else 1), self._atomics_at[address])
            for address, by_block in self._hits.items()
            if self._seen[address] > 5
        ]
        return max(hits, default=(0, 0))

    def totals(self) -> tuple[dict[str, float], dict[str, int]]:
        counts = {name: round(sum(lines.values())) for name, lines in self._by_line.items()}
        worst = {name: max(lines, key=lines.__getitem__) for name, lines in self._by_line.items()}
        hottest, worst["hottest_atomics"] = self._hottest()
        found: dict[str, float] = {
            name: n for name, n in (counts | {"hottest_atomics": round(hottest)}).items() if n
        }
        return found, {name: worst[name] for name in found}


def count(copy: Copy, data: bytes, threads: int) -> tuple[dict[str, float], dict[str, int]]:
    """Totals for one launch, of warps' instructions; and for each, the line of PTX that has the most."""
    rows = np.frombuffer(data, np.uint64).reshape(-1, WARP)
    logs, tally = iter(rows[len(copy.sites) :].reshape(-1, copy.log_rows, WARP)), Tally(copy.scale)
    for site, (warps, lanes) in zip(copy.sites, rows[:, :2].tolist(), strict=False):
        if not site.kind:
            tally.stretch(site, warps, lanes, threads / -(-threads // WARP))
            continue
        for request in _requests(site, next(logs), copy.bits):
            tally.access(site, request, warps * request.share)
    return tally.totals()
