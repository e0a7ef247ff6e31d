"""Ceilings for a GPU that is known only by its name, from NVIDIA's and AMD's data sheets."""

import re

from slowcase.model.step import Ceilings

# The share of a data sheet's figure that the best kernels reach on an H100 or H200.
OF_BANDWIDTH = 0.9
OF_ARITHMETIC = 0.75
# GB/s; then dense TFLOP/s in 16 bits, TF32, fp32 and fp64. The first name that matches counts.
SHEETS = {
    r"\bH200 NVL": (4800, 835, 417, 60, 60),
    r"\bH200\b": (4800, 989, 494, 67, 67),
    r"\bH100 NVL": (3900, 835, 417, 60, 60),
    r"\bH100 PCIe": (2000, 756, 378, 51, 51),
    r"\bH100 80GB HBM3": (3350, 989, 494, 67, 67),
    r"\bA100-SXM4-80GB": (2039, 312, 156, 19.5, 19.5),
    r"\bA100 80GB PCIe": (1935, 312, 156, 19.5, 19.5),
    r"\bA100-(SXM4|PCIE)-40GB": (1555, 312, 156, 19.5, 19.5),
    r"\bMI300X\b": (5300, 1307, 654, 163, 163),
    r"\bMI325X\b": (6000, 1307, 654, 163, 163),
}
# AMD's own "max-achievable" TFLOP/s in fp16 and bf16, which power holds far under the data sheet's:
# https://rocm.blogs.amd.com/software-tools-optimization/measuring-max-achievable-flops-part2/README.html
AMDS_BEST = {"MI300X": (654, 708), "MI325X": (794, 843)}
PRECISIONS = ("float16", "bfloat16", "tf32", "float32", "float64")


def ceilings(name: str) -> Ceilings | None:
    """Return the ceilings of the GPU of that name, or None if it is not listed or is only part of one."""
    sheet = next((sheet for pattern, sheet in SHEETS.items() if re.search(pattern, name)), None)
    if not sheet or "MIG" in name:
        return None
    gbs, half, *others = sheet
    peaks = dict(zip(PRECISIONS, (half, half, *others), strict=True))
    tflops = {precision: OF_ARITHMETIC * peak for precision, peak in peaks.items()}
    origin = f"the data sheet's, times {OF_BANDWIDTH} for memory and {OF_ARITHMETIC} for arithmetic"
    for card, (float16, bfloat16) in AMDS_BEST.items():
        if card in name:
            tflops = {precision: bfloat16 / half * peak for precision, peak in peaks.items()}
            tflops |= {"float16": float16, "bfloat16": bfloat16}
            origin = (
                f"AMD's best in 16 bits, and otherwise the data sheet's, times {OF_BANDWIDTH} for memory "
                f"and {bfloat16 / half:.2f} for arithmetic"
            )
    return Ceilings(origin, OF_BANDWIDTH * gbs, tflops)
