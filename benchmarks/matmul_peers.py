"""Race `matmul` against its strongest peers: `python benchmarks/matmul_peers.py RESULT.json [PART...]`.

Needs a Hopper GPU. The parts are sustained, peers and tilings. Each adds its rows to the file, and takes
minutes.
"""

import math
import random
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd
import parts
import torch
from parts import Row

import slowcase as sc
from slowcase_kernels import matmul
from slowcase_kernels.common import native
from slowcase_kernels.common.calls import Operation
from slowcase_kernels.gemm import costs, plans
from slowcase_kernels.gemm.case import peers
from slowcase_kernels.gemm.tiling import Tiling

Sizes = tuple[int, int, int]
Matmul = Callable[[torch.Tensor, torch.Tensor], torch.Tensor | None]
DEVICE = "cuda"
TILINGS = 12  # of the cost model's favourites, that are raced
TURNS = 4
MOST_CALLS_A_GRAPH = 100
MOST_MULTIPLICATIONS_A_GRAPH = 2**40
TURN_SECONDS = {"float16": 0.35, "float32": 0.8}
SQUARES = [(n, n, n) for n in range(256, 4097, 128)]
LARGE = [(n, n, n) for n in (4096, 8192)]
WEIGHTS = [(4096, 4096), (14336, 4096), (4096, 14336), (1024, 8192)]
SKINNY = [(m, n, k) for m in (1, 8, 32, 128) for n, k in WEIGHTS]
# GPT-2's last layer, and its two backward matmuls.
ODD = [(4096, 50257, 768), (4096, 768, 50257), (50257, 768, 4096)]
MISFITS = [(2176, 2176, 2176), (312, 3360, 2008)]  # which suit no tile
PEERS: dict[str, Matmul] = {"cuBLAS": torch.mm, "tuned": peers.tuned_cublas}


def random_shapes(count: int) -> list[Sizes]:
    """Return shapes that the cost model was not fitted to. Half have rows of whole cache lines."""
    draw = random.Random(1)

    def side(least: int, multiple: int) -> int:
        return math.ceil(least * math.pow(8192 / least, draw.random()) / multiple) * multiple

    return [(side(16, 1), side(256, multiple), side(256, multiple)) for multiple in (64, 8) * (count // 2)]


def operands(dtype: str, m: int, n: int, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return random operands. Those of skinny and odd matmuls lie as a linear layer has them."""
    new = partial(torch.randn, dtype=getattr(torch, dtype), device=DEVICE)
    a = new(k, m).T if m % 2 and (m, n, k) in ODD else new(m, k)
    return a, new(n, k).T if (m, n, k) in SKINNY or n % 2 else new(k, n)


def why_absent(table: pd.DataFrame) -> dict[str, str]:
    """Return the reason of each contender that has no time in some case of a race."""
    return {row.contender: row.reason for row in table.itertuples() if row.status != "ok"}


def race(dtype: str, shapes: list[Sizes], rivals: dict[str, Matmul] = PEERS) -> Row:
    """Race `matmul` against the rivals on these shapes, and return its speedups and everyone's times."""
    raced = sc.race(
        {**rivals, "matmul": matmul},
        partial(operands, dtype),
        [dict(zip("mnk", sizes, strict=True)) for sizes in shapes],
        budget=0.05,
    )
    absent = why_absent(raced.table)
    present = [name for name in rivals if name not in absent]
    by_shape = raced.speedups("matmul", present).ratio
    return {
        "over": {name: f"{raced.speedup('matmul', over=name):.3f}" for name in present}
        | {"the fastest": f"{raced.speedup('matmul', over=present):.3f}"},
        "us": raced.wide("time_us").to_dict("split"),
        "by_shape": by_shape.set_axis(map(str, by_shape.index)).to_dict(),
        "absent": absent,
    }


def seconds_for(graph: torch.cuda.CUDAGraph, replays: int) -> float:
    """Return the seconds that this many replays of the graph take."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(replays):
        graph.replay()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def turn_of(multiply: Matmul, dtype: str, a: torch.Tensor, b: torch.Tensor) -> Callable[[], float]:
    """Return a function that runs one turn of calls, and gives the microseconds a call.

    The calls are in a CUDA graph, which leaves the host out.
    """
    graph = torch.cuda.CUDAGraph()
    calls = max(1, min(MOST_CALLS_A_GRAPH, MOST_MULTIPLICATIONS_A_GRAPH // (len(a) * b.numel())))
    for _ in range(3):  # warms up
        multiply(a, b)
    with torch.cuda.graph(graph):
        for _ in range(calls):
            multiply(a, b)
    seconds_for(graph, 1)
    replays = math.ceil(TURN_SECONDS[dtype] / (seconds_for(graph, 5) / 5))
    return lambda: 1e6 * seconds_for(graph, replays) / (replays * calls)


def sustained(dtype: str, shapes: list[Sizes]) -> Row:
    """Time `matmul` and cuBLAS back to back, by a plain clock.

    They run in the order A B B A, after a turn each to heat the GPU.
    """
    by_shape = {}
    for sizes in shapes:
        given = operands(dtype, *sizes)
        turns = {"cuBLAS": turn_of(torch.mm, dtype, *given), "matmul": turn_of(matmul, dtype, *given)}
        us: dict[str, list[float]] = {name: [] for name in turns}
        for turn in range(1 + TURNS):
            order = list(turns) if turn % 2 else list(turns)[::-1]
            for name in order:
                us[name].append(turns[name]())
        ratio = statistics.mean(us["cuBLAS"][1:]) / statistics.mean(us["matmul"][1:])
        by_shape[str(sizes)] = {"ratio": ratio, "us": {name: times[1:] for name, times in us.items()}}
    return {"by_shape": by_shape}


def with_tiling(tiling: Tiling) -> Matmul:
    """Return a matmul that always uses this tiling."""
    operation = Operation(partial(plans.plan, tiling=tiling))
    return lambda a, b: operation.run((a, b), plans.PLAIN, None, True)


def tilings(m: int, n: int, k: int) -> Row:
    """Race the cost model's favourite tilings, and return their times with what it expects of each."""
    sizes = costs.Matmul(m, n, k, k, k if (m, n, k) in SKINNY else n)
    cost = partial(costs.cost, matmul=sizes, sms=torch.cuda.get_device_properties().multi_processor_count)
    tried = sorted(costs.suitable(sizes), key=cost)[:TILINGS]
    contenders = {"tuned": peers.tuned_cublas, "matmul": matmul} | {
        str(tiling): with_tiling(tiling) for tiling in tried
    }
    table = sc.race(contenders, partial(operands, "bfloat16", m, n, k), budget=0.05).table
    return {
        "us": table.query("status == 'ok'").set_index("contender").time_us.to_dict(),
        "predicted_us": {str(tiling): cost(tiling) for tiling in tried},
        "absent": why_absent(table),
    }


def main(path: Path, *words: str) -> int:
    """Run the parts that `words` names, or all, and return the exit status."""
    native.wait()
    every: dict[str, parts.Part] = {
        "sustained": {
            dtype: partial(sustained, dtype, shapes)
            for dtype, shapes in (("float16", SQUARES), ("float32", LARGE))
        },
        "peers": {
            "float16 squares": partial(race, "float16", SQUARES),
            "float16 random shapes": partial(race, "float16", random_shapes(32)),
            "odd widths": partial(race, "bfloat16", ODD, {"cuBLAS": torch.mm}),
        },
        "tilings": {str(sizes): partial(tilings, *sizes) for sizes in MISFITS + SKINNY},
    }
    return parts.run(path, every, words)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), *sys.argv[2:]) if len(sys.argv) > 1 else __doc__)
