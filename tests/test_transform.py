"""`transform` without a GPU: its language, its planning and its compiled code."""

import itertools
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import slowcase as sc
from slowcase_kernels import transform
from slowcase_kernels.common.maps import mapping
from slowcase_kernels.elementwise import formula, planning
from slowcase_kernels.elementwise.case import ladder, peers, streams

needs_compiler = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is installed on Linux only")
ARCHS = [pytest.param("sm_80", marks=pytest.mark.slow), "sm_90"]


def test_cpu_tensors_give_torchs_result():
    b, c = torch.arange(5, dtype=torch.int8), torch.randn(5)
    assert torch.equal(transform(" -(b + s * c) / +2\n", b=b, c=c, s=np.int32(3)), -(b + 3 * c) / 2)
    assert transform("b", b=b).data_ptr() != b.data_ptr()
    assert transform("b * b", b, b=b) is b
    assert b.tolist() == [0, 1, 4, 9, 16]


def test_the_planned_type_is_torchs():
    for first, second, scalar, ranked in itertools.product(
        formula.C_TYPES, formula.C_TYPES, (2, 0.5), (1, 0)
    ):
        a, b = torch.ones(2, dtype=first), torch.ones((2,) * ranked, dtype=second)
        signature = (("a", first, True), ("b", second, bool(ranked)), ("s", type(scalar), False))
        assert planning.compiled("a * b + s", signature, None, torch.float32).dtype == (a * b + scalar).dtype


@pytest.mark.parametrize(
    "text",
    [
        "x % 2",
        "x // 2",
        "x @ x",
        "eval(x)",
        "exp(x=x)",
        "exp(*x)",
        "x.T",
        "x[0]",
        "x < x",
        "x if x else x",
        "'x' + x",
        "1j * x",
        "~x",
    ],
)
def test_anything_outside_the_subset_is_refused(text):
    with pytest.raises(ValueError, match="may hold names, numbers"):
        transform(text, x=torch.ones(2))


X = torch.ones(6)


@pytest.mark.parametrize(
    ("text", "operands", "error", "message"),
    [
        ("x +", {"x": X}, ValueError, "Cannot parse"),
        ("x; import os", {"x": X}, ValueError, "Cannot parse"),
        ("x" + "+x" * 600, {"x": X}, ValueError, "limit is 1000"),
        ("-" * 200 + "x", {"x": X}, ValueError, "100 operations deep"),
        ("x + y", {"x": X}, ValueError, "uses y"),
        ("x", {"x": X, "y": X}, ValueError, "y was passed"),
        ("out + x", {"x": X, "out": X}, ValueError, "another name"),
        ("s", {"s": 1}, ValueError, "at least one tensor"),
        ("x + y", {"x": X, "y": torch.ones(2)}, ValueError, "x is (6,), y is (2,)"),
        ("exp(x, x)", {"x": X}, ValueError, "exp takes one argument"),
        ("x", {"x": X, "out": torch.ones(2, 3)}, ValueError, "out is (2, 3)"),
        ("x + y", {"x": X, "y": X.to("meta")}, ValueError, "y is on meta"),
        ("x", {"x": X[1:], "out": X[:-1]}, ValueError, "out overlaps x"),
        ("x", {"x": X, "out": torch.ones(6, dtype=torch.int32)}, TypeError, "cannot be written"),
        ("x", {"x": [1, 2]}, TypeError, "not a list"),
        ("x", {"x": X.cfloat()}, TypeError, "x is torch.complex64"),
        ("x - x", {"x": X.bool()}, TypeError, "torch refuses"),
    ],
)
def test_errors_name_the_cause(text, operands, error, message):
    with pytest.raises(error, match=re.escape(message)):
        transform(text, **operands)


def test_a_cpu_tensor_with_no_dimensions_may_stand_beside_any_other():
    assert transform("x * s", x=X.to("meta"), s=torch.tensor(2.0)).is_meta


def test_numbers_alone_stay_real_and_quick():
    assert transform("x * 9**9**9 + (-1)**0.5", x=X).isnan().all()
    assert transform("n * 2**3 * abs(-2)", n=torch.ones(1, dtype=torch.int8)).tolist() == [16]


def test_interleaved_views_do_not_overlap():
    x = torch.arange(6.0)
    transform("2 * x", x[::2], x=x[1::2])
    assert x.tolist() == [2, 1, 6, 3, 10, 5]


arrays = st.tuples(st.sampled_from([1, 2, 4, 8]), st.integers(0, 300))


@given(st.integers(0, 2000) | st.integers(2**32, 2**33), arrays, st.lists(arrays, min_size=1, max_size=3))
def test_packs_are_aligned_and_no_read_leaves_a_tensor(count, out, inputs):
    sizes, starts = [size for size, _ in inputs], [size * offset for size, offset in inputs]
    items = 16 // max(out[0], *sizes)
    head, packs, aligned = mapping.split(count, items, out[0] * out[1], out[0], starts, sizes)
    assert 0 <= count - head - packs * items < 2 * items
    if packs:
        assert out[0] * (out[1] + head) % 128 == 0
        for start, size, is_aligned in zip(starts, sizes, aligned, strict=True):
            first, last = start + head * size, start + (head + (packs - 1) * items) * size
            assert is_aligned == (first % (items * size) == 0)
            if not is_aligned and items * size == 16:
                assert start <= first // 16 * 16
                assert last // 16 * 16 + 32 <= start + count * size


def test_the_int128_reference_carries():
    words = torch.empty(3, 50, 2, dtype=torch.int64).random_(-(2**63), None)

    def numbers(array):
        return [(high << 64 | low % 2**64) % 2**128 for low, high in array.tolist()]

    wanted = [(a + b + 3 * c) % 2**128 for a, b, c in zip(*map(numbers, words), strict=True)]
    assert numbers(streams.reference("nstream", *words)) == wanted


@needs_compiler
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    ("op", "dtype"), [("mul", "int8"), ("triad", "int16"), ("add", "double"), ("nstream", "int128")]
)
def test_each_rung_has_the_loads_that_it_claims(arch, op, dtype):
    size, inputs = streams.element(dtype).size, len(streams.OPERATIONS[op].names)
    expected = {
        ladder.one_item: (size, 1),
        ladder.RUNGS["two items"]: (size, 2),
        ladder.RUNGS["loads first"]: (size, 16 // size),
        ladder.RUNGS["wide loads"]: (16, 1),
        ladder.tuned: (16, 1),
    }
    for rung, (width, count) in expected.items():
        code = sc.disassemble(rung.kernel(op, dtype), arch)
        assert (code["loads"], code["stores"]) == ({str(width): count * inputs}, {str(width): count}), (
            rung.name
        )
        assert code["local_bytes"] == 0


@needs_compiler
@pytest.mark.parametrize("arch", ARCHS)
def test_the_reported_kernel_waits_between_its_loads(arch):
    def order(rung):
        lines = sc.disassemble(rung.kernel("mul", "int64"), arch)["instructions"]
        return re.findall("LDG|STG", " ".join(lines))

    assert order(ladder.RUNGS["two items"]) == ["LDG", "STG", "LDG", "STG"]
    assert order(ladder.RUNGS["loads first"]) == ["LDG", "LDG", "STG", "STG"]


@needs_compiler
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.slow
def test_every_type_compiles_misaligned_with_wide_stores_and_no_contraction(arch):
    for dtype in formula.C_TYPES:
        plan = planning.compiled("a * a + b", (("a", dtype, True), ("b", dtype, True)), None, torch.float32)
        code = sc.disassemble(plan.map.kernel(aligned=(True, False), ragged=True), arch)
        assert code["loads"]["16"] >= 3
        assert "16" in code["stores"]
        assert code["local_bytes"] == 0
        assert not re.search(r"\b[FD]FMA", " ".join(code["instructions"]))


@needs_compiler
@pytest.mark.parametrize("arch", ARCHS)
def test_dot_and_the_latency_probe_compile(arch):
    for dtype in ("float", "double"):
        partials, total = (sc.disassemble(kernel, arch) for kernel in ladder.dot_kernels(dtype))
        assert partials["loads"]["16"] >= 2
        assert any("SHFL" in line for line in total["instructions"])
    assert set(sc.disassemble(ladder.CHASE, arch)["loads"]) == {"8"}


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_90", "sm_100"])
def test_the_peers_build(arch):
    assert b"thrust_version" in peers.build("float", arch).read_bytes()


def test_without_nvcc_the_peers_are_skipped_with_the_reason(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *args, **options: None)
    peers._nvcc.cache_clear()
    with pytest.raises(NotImplementedError, match="nvcc was not found"):
        peers.build("float", "sm_90")


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("slowcase_kernels", "cupy triton pandas matplotlib slowcase"),
        ("slowcase.cli", "torch pandas slowcase_kernels"),
    ],
)
def test_imports_stay_light(module, absent):
    script = f"import sys; from {module} import *; print(*set({absent.split()}) & set(sys.modules))"
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
        == "\n"
    )
