"""`cat` without a GPU: its plans, its kernels emulated and disassembled, and its dealings with torch."""

import random
import sys
from collections import Counter

import cat_cases
import emulator
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

import slowcase as sc
from slowcase_kernels import cat
from slowcase_kernels.common.plans import divisor
from slowcase_kernels.concat import function, launches, layout, paths, plans
from slowcase_kernels.concat.case import ladder, shapes

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs NVRTC and g++")


@linux_only
def test_every_output_byte_is_written_once_from_the_right_place():
    taken = Counter()
    whole_words = ([torch.randn(3000, 4 * width) for width in (1, 2, 1, 3, 9, 8)], 1)  # rare by chance
    for seed in range(1500):
        tensors, dim = cat_cases.case(seed) if seed % 500 else whole_words
        want = torch.cat(tensors, dim)
        if (joined := plans.join(tensors, dim, None)) is None:
            assert not want.numel()
            continue
        assert joined.result == (want.shape, want.stride(), want.dtype), seed
        out, _ = cat_cases.guarded_like(want, random.Random(seed).choice([0, 0, 0, 16, 1, 7]))
        if not (table := joined.table([t.data_ptr() for t in tensors], out.data_ptr() % 128, None)):
            continue
        emulator.checked(table.launches(joined.filled, len(tensors)), tensors, out, table.scratch)
        assert cat_cases.same_bits(out, want), seed
        taken.update(line for line in table.kernel.prelude.splitlines())
    for define in (
        "ALIGNED 1",
        "ALIGNED 0",
        "STRIDED 1",
        "HINTED 1",
        "GROUPED 0",
        "GROUPED 1",
        "RAGGED 1",
        "Unit uint4",
    ):
        assert taken[f"#define {define}"] >= 3, define


@given(
    st.lists(
        st.tuples(st.integers(1, 3), st.sampled_from([0, 1, 2, 3, 4, 6, 12, 36])), min_size=4, max_size=5
    )
)
def test_the_memory_format_is_torchs_even_when_ambiguous(axes):
    tensor = torch.zeros(400).as_strided(*zip(*axes, strict=True))
    assert plans.join([tensor, tensor], 1, None).result.strides == torch.cat([tensor, tensor], 1).stride()


@given(st.integers(1, 2**40), st.integers(0, 2**48))
def test_division_by_the_inverse_is_at_most_one_low(value, number):
    assert number // value - (number * divisor(value)[1] >> 64) in (0, 1)
    number %= 2**32
    assert number // value - (number * (divisor(value)[1] >> 32) >> 32) in (0, 1)


def launch_for(tensors, dim):
    """From tensors without memory, so the real sizes cost nothing."""
    return plans.join(tensors, dim, None).table([t.storage_offset() * t.itemsize for t in tensors], 0, None)


@linux_only
@pytest.mark.parametrize("arch", [pytest.param("sm_80", marks=pytest.mark.slow), "sm_90"])
@pytest.mark.slow
def test_the_hard_shapes_get_wide_loads_whole_words_and_no_spills(arch):
    def inputs(make, dtype):
        return make(lambda *shape: torch.empty(shape, dtype=dtype, device="meta"))

    dtypes = (torch.int8, torch.float16, torch.float32, torch.float64)
    for kernel in {
        launch_for(*inputs(make, dtype)).kernel for make in shapes.HARD.values() for dtype in dtypes
    }:
        code = sc.disassemble(kernel, arch)
        assert code["local_bytes"] == 0
        if kernel.name == "cat_words":
            assert "16" in code["loads"]
            assert "16" in code["stores"]
        else:
            assert any("LDGSTS" in line and ".128" in line for line in code["instructions"])
            assert max(map(int, code["stores"])) >= 4


@linux_only
@pytest.mark.parametrize("arch", [pytest.param("sm_80", marks=pytest.mark.slow), "sm_90"])
def test_rarer_kernels_compile(arch):
    meta = torch.empty(64, 8, 4, 32, device="meta")
    strided, spilled = launch_for([meta.transpose(1, 2)] * 2, 3), launch_for([meta] * 3000, 0)
    assert ("STRIDED 1" in strided.kernel.prelude, len(spilled.scratch)) == (True, 1)
    for kernel in (strided.kernel, spilled.kernel, launches.UPLOAD):
        assert sc.disassemble(kernel, arch)["local_bytes"] == 0


@linux_only
@pytest.mark.parametrize("arch", [pytest.param("sm_80", marks=pytest.mark.slow), "sm_90"])
@pytest.mark.parametrize(
    ("rung", "size", "load"),
    [
        (ladder.RUNGS["one element"], 4, 4),
        (ladder.RUNGS["wide loads"], 2, 2),
        (ladder.RUNGS["capped grid"], 4, 16),
        (ladder.RUNGS["half loads"], 2, 8),
    ],
)
def test_the_history_has_wide_loads_and_narrow_stores(arch, rung, size, load):
    code = sc.disassemble(rung.kernel(size), arch)
    assert (max(map(int, code["loads"])), set(code["stores"])) == (load, {str(size)})


def test_a_transposed_input_suits_neither_kernel():
    described = layout.describe([((64, 64), (1, 64))] * 2, 0, [0, 1], 4)
    assert paths.choose(described, 4, 4, 0, None) is None


X = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("tensors", "dim"),
    [
        ([], 0),
        (X, 0),
        ([X, 1], 0),
        ([1, X], 0),
        ([X], 2),
        ([X], -3),
        ([X], 0.5),
        ([X, X.T], 0),
        ([X, X[0]], 0),
        ([X[0, 0]], 0),
    ],
)
def test_errors_are_torchs(tensors, dim):
    with pytest.raises(Exception, match=r".") as expected:
        torch.cat(tensors, dim)
    with pytest.raises(expected.type):
        cat(tensors, dim)
    if isinstance(tensors, list) and isinstance(dim, int) and tensors and all(map(torch.is_tensor, tensors)):
        assert plans.join(tensors, dim, None) is None


def test_cpu_tensors_go_to_torch_but_overlap_is_always_refused():
    assert torch.equal(cat((X, X.double()), -1), torch.ones(2, 6, dtype=torch.float64))
    assert cat([X.to_sparse(), X.to_sparse()]).is_sparse
    memory = torch.arange(12.0)
    with pytest.raises(RuntimeError, match="overlaps"):
        cat([memory[::4], memory[9:]], out=memory[:6])
    assert cat([memory[1:6:2], memory[7::2]], out=memory[::2]).tolist() == [1, 3, 5, 7, 9, 11]


def test_the_operator_satisfies_autograd_and_the_compiler():
    tensors = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in [(2, 3), (0,), (2, 0), (2, 1)]
    ]
    assert torch.autograd.gradgradcheck(lambda *tensors: function._OPERATOR(tensors, -1) ** 2, tensors)
    assert set(torch.library.opcheck(function._OPERATOR, (tensors, 1)).values()) == {"SUCCESS"}
    assert torch.equal(torch.compile(cat, fullgraph=True, backend="eager")([X, X], 1), torch.ones(2, 6))


def test_the_compiler_is_given_our_operator_for_gpu_tensors():
    class Join(torch.nn.Module):
        def forward(self, a, b):
            return cat([a, b], 1)

    with FakeTensorMode():
        a, b = torch.empty(2, 3, device="cuda"), torch.empty(2, 5, device="cuda")
    (call,) = torch.export.export(Join(), (a, b), strict=True).graph.find_nodes(
        op="call_function", target=function._OPERATOR
    )
    assert call.meta["val"].shape == (2, 8)
