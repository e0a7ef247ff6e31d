"""Counting copies of real kernels: what they count, and that they change nothing."""

import itertools
import shlex
import shutil
import sys
from functools import partial
from types import SimpleNamespace

import cupy
import numpy as np
import pytest
import torch

import slowcase as sc
from slowcase import cli
from slowcase.model.measurements import Case, Entry
from slowcase.racing.race import Race

COUNT = 1 << 20
HEAD = "int i = blockIdx.x * 256 + threadIdx.x, lane = threadIdx.x % 32;"


def longest(function, inputs=lambda: torch.rand(COUNT, device="cuda")):
    race = Race({"one": function}, inputs, inplace=[0], check=False)
    case = Case({}, {"one": Entry(end_to_end_ns=[100_000])}, "cold")
    return race.investigate(case, ["one"], False).steps[0].kernels[0]


def launcher(body, before=""):
    kernel = cupy.RawKernel(
        f'{before}\nextern "C" __global__ void k(float* x, int n) {{\n{HEAD}\n{body}\n}}', "k"
    )
    return lambda x: kernel((COUNT // 256,), (256,), (np.intp(x.data_ptr()), np.int32(COUNT)))


@pytest.mark.parametrize(
    ("body", "for_each_warp"),
    [
        ("x[i] += 1;", {"load_sectors": 4, "store_sectors": 4, "load_waste": 0, "idle_instructions": 0}),
        ("x[i] = x[(i * 8) & (n - 1)];", {"load_sectors": 32, "load_waste": 28}),
        ("if (lane < 8) x[i] = 1;", {"store_requests": 1, "store_sectors": 1}),
        (
            "__shared__ float s[2048]; s[threadIdx.x] = x[i]; __syncthreads(); x[i] = s[threadIdx.x * 8];",
            {"shared_passes": 2, "shared_conflicts": 7},
        ),
        ("atomicAdd(x + lane % 2, 1.f);", {"atomics": 32, "repeated_atomics": 30, "hottest_atomics": 16}),
        ("atomicAdd(x + i, 1.f);", {"atomics": 32, "hottest_atomics": 0}),
        ("x[i] = x[i] * 0.1 + i % n;", {"fp64s": 1, "divisions": 1}),
        (
            "__shared__ float s[256]; float* p = n > 5 ? x + i : s + threadIdx.x; __syncthreads(); *p += 1;",
            {"load_sectors": 4, "store_sectors": 4, "shared_passes": 0},
        ),
    ],
)
def test_the_counts_are_those_of_the_code(body, for_each_warp):
    kernel = longest(launcher(body))
    assert {name: kernel.counts.get(name, 0) / (COUNT / 32) for name in for_each_warp} == pytest.approx(
        for_each_warp
    )


def test_lanes_in_different_branches_are_idle_in_turn():
    branch = "for (int r = 0; r < n >> 12; r++) v = {};"
    body = (
        f"float v = x[i]; if (lane % 2) {branch.format('v * v')} else {branch.format('__sinf(v)')} x[i] = v;"
    )
    counts = longest(launcher(body)).counts
    assert counts["idle_instructions"] / counts["instructions"] == pytest.approx(0.5, abs=0.03)


def test_the_copy_writes_nothing_and_ends_though_it_waits_for_a_write():
    total, calls = torch.zeros(COUNT, device="cuda"), itertools.count()
    body = "volatile float* p = x + i; float before = *p; atomicAdd(x + i, 1.f); *p += 1;"
    launch = launcher(f"{body} while (*p == before);")
    address = SimpleNamespace(data_ptr=partial(int, total.data_ptr()))  # which the race cannot put back
    assert longest(lambda x: (launch(address), next(calls))).counts["atomics"] == COUNT
    assert total.unique().tolist() == [2 * next(calls)]


def test_the_line_is_that_of_the_source():
    kernel = longest(launcher("float v = x[i];\nx[(i * 8) & (n - 1)] = v;"))
    assert kernel.lines["store_waste"] == "source:5"


def test_each_kind_of_kernel_has_its_code_read_and_the_closed_ones_have_not():
    elementwise = cupy.ElementwiseKernel("T x", "T y", "y = x * x", "square")
    reduction = cupy.ReductionKernel("T x", "T y", "x", "a + b", "y = a", "0", "total")
    source = "template <class T> __global__ void twice(T* x) { x[threadIdx.x] *= 2; }"
    template = cupy.RawModule(code=source, name_expressions=["twice<float>"]).get_function("twice<float>")
    measured = [
        lambda x: elementwise(cupy.asarray(x)),
        lambda x: template((1,), (32,), (cupy.asarray(x),)),
        torch.compile(lambda x: x.sin() + 1),
    ]
    assert [longest(function).unmeasured for function in measured] == [""] * 3
    for kernel in map(
        longest, [torch.neg, lambda x: cupy.asarray(x) + 1, lambda x: reduction(cupy.asarray(x))]
    ):
        assert (bool(kernel.code.loads), "no PTX" in kernel.unmeasured) == (True, True)
    closed = longest(lambda x: x.view(1024, -1) @ x.view(1024, -1))
    assert (closed.code, closed.unmeasured) == (None, "it is NVIDIA's closed code")


def test_one_contender_is_enough():
    launch = launcher("x[(i * 32) & (n - 1) | i >> 15] = i;")
    race = sc.race(
        {"mine": launch}, lambda: torch.rand(COUNT, device="cuda"), inplace=[0], check=False, budget=0.05
    )
    assert race.explain().causes[0].kind == "uncoalesced access"


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_python_command_is_profiled_by_injection(tmp_path, capfd):
    script = (
        "import torch; x = torch.ones(1 << 20, device='cuda'); [x.neg().sum().item() for _ in range(200)]"
    )
    assert (
        cli.main(["profile", "--out", str(tmp_path), "--", *shlex.split(sys.executable), "-c", script]) == 0
    )
    print(said := capfd.readouterr().out)
    assert "synchronization" in said and "Its start-up" in said
    kernels = sc.profile(next(tmp_path.glob("*-profile.json"))).kernels
    assert kernels[kernels.kernel.str.contains("neg_kernel")]["count"].tolist() == [200]
