import math
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import slowcase as sc
from slowcase.gpu import pointers
from slowcase_kernels import matmul
from slowcase_kernels.common.calls import Call
from slowcase_kernels.gemm import costs, hopper, paths, plans, split_fp32, staging
from slowcase_kernels.gemm.case import ladder, placement
from slowcase_kernels.gemm.portable import Tile
from slowcase_kernels.gemm.tiling import SHARED_BYTES, Tiling

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs NVRTC and Triton")
extents = st.integers(1, 300) | st.integers(1, 9000) | st.integers(1, 2**24)


def square(n):
    return costs.Matmul(n, n, n, n, n)


@linux_only
@pytest.mark.slow
def test_the_triton_kernels_under_the_interpreter():
    cases = Path(__file__).parent / "support/interpreted.py"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--slow", cases]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_every_tiling_fits_in_shared_memory_with_three_stages():
    for tiling in costs.candidates(True):
        for each in (tiling, tiling._replace(direct=True)):
            assert each.shared_bytes <= SHARED_BYTES and each.stages >= 3, each
            assert each.rows % each.box_rows == each.buffers.rows % each.box_rows == 0


@settings(max_examples=100)
@given(extents, extents, extents, st.booleans(), st.sampled_from([132, 114, 60]))
def test_the_choice_suits_the_matmul(m, n, k, along_k, sms):
    tiling = costs.choose(costs.Matmul(m, n, k, 8 * k, 8 * n, along_k), sms)
    assert tiling._replace(splits=1, joined=False) in costs.candidates(along_k)
    assert tiling.shared_bytes <= SHARED_BYTES and tiling.stages >= 3
    assert tiling.splits == 1 or m * n <= costs.FEW_RESULTS
    assert m * n > costs.FEW_RESULTS or k / tiling.splits <= costs.MAX_UNSPLIT


@pytest.mark.parametrize("n", range(1536, 4097, 128))
def test_the_choice_fills_the_last_wave(n):
    tiling = costs.choose(square(n), 132)
    waves = -(-math.prod(tiling.grid(n, n)) * tiling.cluster // 132)
    assert n * n / (waves * 132 * tiling.rows * tiling.columns) > 0.87


@pytest.mark.parametrize("m", [1, 8, 32, 128])
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (14336, 4096), (4096, 14336), (1024, 8192)])
def test_a_skinny_matmul_takes_one_launch(m, n, k):
    tiling = costs.choose(costs.Matmul(m, n, k, k, k), 132)
    assert tiling.splits == 1 or tiling.joined


def test_misaligned_rows_make_blocks_share_their_loads():
    assert [bool(costs.choose(square(n), 132).share) for n in (3000, 3072)] == [True, False]


@pytest.mark.parametrize(
    ("make", "along_k"),
    [
        (lambda x: x, True),
        (lambda x: x.T, False),
        (lambda x: x[3:, 8:21], True),
        (lambda x: x[:1, :5], True),
        (lambda x: x[:, ::2], None),
        (lambda x: x[:1].expand(9, 64), None),
        (lambda x: x[:, :63].contiguous(), None),
        (lambda x: x[:, :63].contiguous().T, None),
    ],
)
def test_what_bulk_copies_cannot_read_is_copied_to_what_they_can(make, along_k, gpu):
    x = make(torch.randn(40, 64).half())
    operand = hopper.Operand.of(x.shape, x.stride())
    assert (operand and operand.along_k) == along_k
    b = torch.ones(x.shape[1], 8).half()
    torch.testing.assert_close(matmul(x, b), x @ b)
    assert len(gpu.launched) == 1 + (along_k is None)


@pytest.mark.parametrize(
    ("joined", "launched"), [(False, ["matmul_half", "matmul_reduce"]), (True, ["matmul_half"])]
)
def test_a_cluster_sums_its_splits_with_no_second_launch(joined, launched, gpu):
    a, b = torch.randint(-2, 3, (8, 640)).half(), torch.randint(-2, 3, (640, 192)).half()
    plan = plans.plan(Call((a, b), plans.PLAIN, None), Tiling(16, 1, splits=8, joined=joined))
    assert torch.equal(plan.run((a, b), None), a @ b)
    assert (gpu.launched, bool(plan.scratch)) == (launched, not joined)
    assert plan.launches[0].blocks == 3 * 5  # ten steps of K make five splits, not eight
    assert f"#define JOINED {5 if joined else 1}\n" in plan.launches[0].kernel.prelude


@linux_only
@pytest.mark.parametrize(
    ("stem", "tiling", "dtype", "along_k", "matmuls"),
    [
        ("half", Tiling(16, 1), torch.float16, (True, False), 4),
        ("half", Tiling(256, 2, share="A"), torch.bfloat16, (False, True), 4),
        ("half", Tiling(208, 2, 2, share="B"), torch.float16, (True, True), 8),
        ("half", Tiling(176, 3, share="AAB"), torch.float16, (True, False), 4),
        ("half", Tiling(192, 3), torch.float16, (False, False), 4),
        ("half", Tiling(16, 1, splits=8, direct=True, joined=True), torch.bfloat16, (True, True), 4),
        ("half", Tiling(128, 2, splits=4, direct=True, joined=True), torch.float16, (True, False), 4),
        ("single", split_fp32.TILING, torch.float16, (True, True), 6),
    ],
)
@pytest.mark.parametrize(("biased", "is_odd"), [(False, False), (True, False), (True, True)])
def test_the_hopper_kernels_neither_spill_nor_wait_between_matmuls(
    stem, tiling, dtype, along_k, matmuls, biased, is_odd
):
    if is_odd:
        tiling = tiling._replace(rows=min(tiling.rows, costs.MAX_ODD_ROWS[tiling.consumers, tiling.slabs]))
        tiling = tiling._replace(rows=tiling.rows if along_k[0] else tiling.rows // 64 * 64)
    in_bulk = not (is_odd or tiling.direct)
    code = sc.disassemble(hopper.kernel(stem, tiling, dtype, along_k, False, biased, in_bulk), "sm_90")
    ((opcode, count),) = code["matrix"].items()
    assert (opcode.split(".")[:2], count) == (["HGMMA", f"64x{tiling.rows}x16"], matmuls)
    assert ("BF16" in opcode) == (dtype is torch.bfloat16)
    assert code["local_bytes"] == 0
    assert code["loads"]["bulk"] >= 2
    assert sum("WARPGROUP.DEPBAR" in line for line in code["instructions"]) <= 2


@linux_only
def test_an_fp32_consumer_passes_its_turn_before_it_waits_for_its_own_matmuls():
    kernel = hopper.kernel("single", split_fp32.TILING, torch.float16, (True, True), False)
    listing = "\n".join(sc.disassemble(kernel, "sm_90")["instructions"])
    order = re.findall(r"BAR\.SYNC|HGMMA|BAR\.ARV|WARPGROUP\.DEPBAR", listing)
    assert order == ["BAR.SYNC", *["HGMMA"] * 6, "BAR.ARV", "WARPGROUP.DEPBAR", "BAR.SYNC"]


@linux_only
@pytest.mark.parametrize(("target", "suffix"), [("gfx942", "_f16"), ("gfx90a", "f16")])
def test_the_triton_rungs_compile_for_amd(target, suffix):
    def compiled(tile, **options):
        return sc.disassemble(ladder.compile_for_amd(tile, target, **options), target)

    plain, tuned = compiled(ladder.PLAIN), compiled(Tile(128, 128, 64), matrix_instr_nonkdim=16, kpack=2)
    assert [*plain["matrix"], *tuned["matrix"]] == [
        f"v_mfma_f32_{shape}{suffix}" for shape in ("32x32x8", "16x16x16")
    ]
    assert "16" in tuned["shared_loads"] and "16" not in plain["shared_loads"]
    for code in (plain, tuned):
        assert (list(code["loads"]), code["local_bytes"]) == (["16"], 0)
        assert 0 < code["shared_bytes"] <= 64 << 10
    with pytest.raises(ValueError, match=target):
        sc.disassemble(ladder.compile_for_amd(ladder.PLAIN, target), "sm_90")


@given(st.integers(1, 3000), st.integers(1, 3000), st.sampled_from([4, 1 << 14, 1 << 20]))
def test_staging_computes_each_result_once_after_its_operands_arrive(m, n, depth_bytes):
    rows_here, columns_here, area = np.zeros(m, int), np.zeros(n, int), 0
    for step, (operand, rows, columns) in enumerate(staging.schedule(m, n, depth_bytes)):
        (rows_here[rows] if operand == "A" else columns_here[columns])[:] += 1
        assert rows_here[rows].all() and columns_here[columns].all()
        block = len(rows_here[rows]) * len(columns_here[columns])
        assert (block == 0) == (step == 0)
        area += block
        assert area == rows_here.sum() * columns_here.sum()
    assert set(rows_here) == set(columns_here) == {1}


@pytest.mark.parametrize(
    "shapes",
    [((5, 7), (7, 3)), ((2, 5, 7), (7, 3)), ((7,), (7, 3)), ((2, 5, 7), (2, 7, 3)), ((2, 0, 7), (7, 3))],
)
def test_on_the_cpu_it_is_torch_with_gradients(shapes):
    a, b = (torch.randn(shape, requires_grad=True) for shape in shapes)
    got, want = matmul(a, b), a @ b
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(c.square().sum(), (a, b)) for c in (got, want)))


def test_the_operator_passes_torchs_own_checks():
    a, b = torch.randn(5, 7, requires_grad=True), torch.randn(7, 3)
    assert set(torch.library.opcheck(torch.ops.slowcase.matmul, (a, b)).values()) == {"SUCCESS"}


def test_bad_arguments_are_refused_and_an_empty_out_is_resized():
    a, b = torch.randn(4, 4), torch.randn(4, 4)
    for call, cause in [
        (lambda: matmul(a, b[:3]), "cannot be multiplied"),
        (lambda: matmul(a, b.half()), "dtype"),
        (lambda: matmul(a, b, out=a), "overlaps"),
        (lambda: matmul(a, b, out=torch.empty(1, 4).expand(4, 4)), "overlaps"),
        (lambda: matmul(a, b, out=torch.empty(3, 4)), "shape"),
        (lambda: matmul(a, b, out=b.half()), "float16"),
        (lambda: matmul(a.clone().requires_grad_(), b, out=b.clone()), "automatic differentiation"),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            call()
    assert torch.equal(matmul(a, b, out=torch.empty(0)), a @ b)


def test_fp32_does_without_its_parts_when_there_is_no_room(monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(split_fp32, "suits", lambda *_: True)
    monkeypatch.setattr(split_fp32, "multiply", full)
    a, out = torch.randn(2, 8, 8)
    paths._single(a, a, out, 132)
    assert torch.equal(out, a @ a)


def test_managed_memory_is_refused_past_half_of_what_is_free(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (2 * 3 * 4 * 1024**2 - 2, 0))
    with pytest.raises(ValueError, match="over half"):
        placement.managed(1024, 3, prefetch=False)


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"MEMORY_TYPE": 2}, None),
        ({"MEMORY_TYPE": 1}, pointers.ON_HOST),
        ({"MEMORY_TYPE": 2, "IS_MANAGED": 1}, pointers.MANAGED),
    ],
)
def test_the_warning_follows_what_the_driver_says(attributes, expected, monkeypatch):
    class OnGpu(torch.Tensor):
        is_cuda, is_cpu = True, False

    def ask(attribute, address):
        return 0, attributes.get(attribute.name.removeprefix("CU_POINTER_ATTRIBUTE_"), 0)

    monkeypatch.setattr("cuda.bindings.driver.cuPointerGetAttribute", ask)
    assert pointers.warning([torch.ones(3).as_subclass(OnGpu), torch.tensor(1.0)]) == expected
    assert pointers.warning([torch.ones(3)]) == pointers.ON_HOST
