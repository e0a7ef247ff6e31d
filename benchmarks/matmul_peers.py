"""`matmul` against its strongest peers, on Hopper: `python benchmarks/matmul_peers.py RESULT.json [PART...]`.

The parts are sustained, peers and tilings. Each adds its rows to the file, and takes minutes.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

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
Product = Callable[[torch.Tensor, torch.Tensor], torch.Tensor | None]
DEVICE, TILINGS_OF_A_KIND, LARGEST_CLUSTER = "cuda", 4, 8
SQUARES = [(n, n, n) for n in range(256, 4097, 128)]
LARGE = [(n, n, n) for n in (4096, 8192)]
WEIGHTS = [(4096, 4096), (14336, 4096), (4096, 14336), (1024, 8192)]
SKINNY = [(m, n, k) for m in (1, 8, 32, 128) for n, k in WEIGHTS]
MISFITS = [(2176, 2176, 2176), (312, 3360, 2008)]  # where the cost model has chosen badly
PEERS: dict[str, Product] = {"cuBLAS": torch.mm, "tuned": peers.tuned_cublas, "DeepGEMM": peers.deep_gemm}


def operands(dtype: str, m: int, n: int, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A skinny product's weight lies as a linear layer keeps it."""
    new = partial(torch.randn, dtype=getattr(torch, dtype), device=DEVICE)
    return new(m, k), new(n, k).T if (m, n, k) in SKINNY else new(k, n)


def why_absent(table: pd.DataFrame) -> dict[str, str]:
    return {row.contender: row.reason for row in table.itertuples() if row.status != "ok"}


def race(dtype: str, shapes: list[Sizes], load: Literal["single", "sustained"] = "single") -> Row:
    rivals = {"cuBLAS": torch.mm} if dtype == "float32" else PEERS
    raced = sc.race(
        {**rivals, "matmul": matmul},
        partial(operands, dtype),
        [dict(zip("mnk", sizes, strict=True)) for sizes in shapes],
        budget=0.05,
        load=load,
    )
    absent = why_absent(raced.table)
    present = [name for name in rivals if name not in absent]
    by_shape = raced.speedups("matmul", present).ratio
    return {
        "over": {name: str(raced.speedup("matmul", over=name)) for name in present},
        "over the fastest": str(raced.speedup("matmul", over=present)),
        "by_shape": by_shape.set_axis(map(str, by_shape.index)).to_dict(),
        "absent": absent,
    }


def with_tiling(tiling: Tiling) -> Product:
    operation = Operation(partial(plans.plan, tiling=tiling))
    return lambda a, b: operation.run((a, b), plans.PLAIN, None, True)


def tilings(m: int, n: int, k: int) -> Row:
    """The cost model's favourites, whole and split. It never picks the joined ones, which it cannot price."""
    product = costs.Product(m, n, k, k, k if (m, n, k) in SKINNY else n)
    cost = partial(costs.cost, product=product, sms=torch.cuda.get_device_properties().multi_processor_count)
    ranked = sorted(costs.suitable(product), key=cost)
    whole = [tiling for tiling in ranked if tiling.splits == 1][:TILINGS_OF_A_KIND]
    split = [tiling for tiling in ranked if 1 < tiling.splits <= LARGEST_CLUSTER][:TILINGS_OF_A_KIND]
    tried = whole + split + [tiling._replace(joined=True) for tiling in split]
    contenders = {"tuned": peers.tuned_cublas, "matmul": matmul} | {str(t): with_tiling(t) for t in tried}
    table = sc.race(contenders, partial(operands, "bfloat16", m, n, k), budget=0.05).table
    return {
        "us": table.query("status == 'ok'").set_index("contender").time_us.to_dict(),
        "predicted_us": {str(tiling): cost(tiling) for tiling in whole + split},
        "absent": why_absent(table),
    }


def main(path: Path, *words: str) -> int:
    native.wait()
    every: dict[str, parts.Part] = {
        "sustained": {
            dtype: partial(race, dtype, shapes, "sustained")
            for dtype, shapes in (("float16", SQUARES), ("float32", LARGE))
        },
        "peers": {
            "float16 squares": partial(race, "float16", SQUARES),
            "bfloat16 squares": partial(race, "bfloat16", SQUARES[::6]),  # DeepGEMM compiles for each
            "bfloat16 skinny": partial(race, "bfloat16", SKINNY),
        },
        "tilings": {str(sizes): partial(tilings, *sizes) for sizes in MISFITS + SKINNY},
    }
    return parts.run(path, every, words)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), *sys.argv[2:]) if len(sys.argv) > 1 else __doc__)
