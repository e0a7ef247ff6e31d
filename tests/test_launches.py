"""What each launch packs, read back through the layout that NVRTC gives its kernel's own struct."""

import contextlib
import ctypes
import re
import struct
from types import SimpleNamespace

import hollow_gpu
import pytest
import torch
import triton
from cuda.bindings import driver
from simulated_lab import H100

from slowcase_kernels.common import compiler, runtime, tensor_maps
from slowcase_kernels.common.calls import Call
from slowcase_kernels.common.maps.mapping import Array, Element, Map, Shape
from slowcase_kernels.common.plans import Scalar
from slowcase_kernels.concat import launches, plans
from slowcase_kernels.concat.case import ladder as joins
from slowcase_kernels.elementwise import planning
from slowcase_kernels.elementwise.case import ladder as maps
from slowcase_kernels.gemm import hopper, split_fp32, triton_kernels, triton_launches
from slowcase_kernels.gemm.tiling import Tiling
from slowcase_kernels.plasma import simulations
from slowcase_kernels.plasma.case import ladder as plasma
from slowcase_kernels.plasma.model import Plasma

MARK = 0x1234_5678_9ABC_DEF0
CHECKED = set(re.findall(r'"(\w+/[\w/]+\.cu)"', open(__file__).read()))  # noqa: SIM115


class OnTheCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **{key: value for key, value in (kwargs or {}).items() if key != "device"})


@pytest.fixture
def packed(monkeypatch):
    """Gives a check of the next launch, from its file and the values that its fields must hold."""
    made = []
    card = SimpleNamespace(multi_processor_count=132, L2_cache_size=1 << 10, major=8)
    card.shared_memory_per_block_optin = 200 << 10
    monkeypatch.setattr(runtime.Kernel, "launch", lambda self, device, *rest: made.append((self, *rest[:2])))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device=None: card)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: -1)
    monkeypatch.setattr(tensor_maps, "encode", lambda address, *_: struct.pack("Q120x", address))

    def check(file, fields, blocks=None):
        kernel, launched, arguments = made.pop(0)
        places = ", ".join(
            f"__INTADDR__(&((Arguments*)0)->{f}), sizeof(((Arguments*)0)->{f})" for f in fields
        )
        # As a template, the kernel itself is not compiled.
        source = kernel.source.replace('extern "C" __global__', "template <int> __global__")
        source += f"\n__device__ u64 layout[] = {{{MARK}, sizeof(Arguments), {places}}};"
        table = compiler.cubin(source, file, "sm_90a").partition(struct.pack("Q", MARK))[2]
        size, *spans = struct.unpack_from(f"{1 + 2 * len(fields)}Q", table)
        found = {}
        for (name, value), offset, width in zip(fields.items(), spans[::2], spans[1::2], strict=True):
            code = {4: "f", 8: "d"} if isinstance(value, float) else {2: "H", 4: "I", 8: "Q"}
            (found[name],) = struct.unpack_from(code[width], arguments, offset)
        wanted = {name: v.data_ptr() if torch.is_tensor(v) else v for name, v in fields.items()}
        assert (kernel.file, found, launched) == (file, wanted, blocks or launched)
        assert len(arguments) >= size, "the driver reads the whole struct"

    with OnTheCpu():
        yield check


def test_every_kernel_is_checked_here():
    files = (path for path in compiler.PACKAGE.rglob("*.cu") if "Arguments args" in path.read_text())
    assert {str(path.relative_to(compiler.PACKAGE)) for path in files} == CHECKED


def test_transform(packed):
    single = Element("float", 4)
    mapped = Map(
        "m", "x0 * s0 + x1 * s1 + s2", single, [single], Shape(4), [single], ["float", "double", "u32"]
    )
    arrays = [Array(slot, [1], offset) for slot, offset in enumerate([120, 8, 0])]
    scalars = [Scalar(slot, c_type) for slot, c_type in enumerate(mapped.scalars, 3)]
    mapped.planned(5003, arrays, scalars, None).run(-1, [4096 + 120, 8192 + 120, 64, 1.5, 2.5, -1])
    fields = {"out": 4224, "head": 2, "packs": 1250, "tail": 1, "x0": 8320, "x1": 64}
    packed("common/maps/map.cu", fields | {"s0": 1.5, "s1": 2.5, "s2": 2**32 - 1}, blocks=5)


def test_transform_with_strides(packed):
    a, b = torch.ones(40, 96), torch.ones(96, 40)
    for file, other, extent in [("common/maps/strided.cu", a[0], 3840), ("common/maps/turned.cu", b.T, 40)]:
        out = planning.plan("a * s + b", "abs", Call([a, other, 2.5], 0, None)).run([a, other, 2.5])
        fields = {"out": out, "x0": a, "x1": other, "s0": 2.5, "width": 96, "extent": extent}
        packed(file, fields | {"out_strides[1]": 96, "x1_strides[0]": other.stride(-1)})


def test_the_streams_dot_and_chase(packed):
    a, b = torch.ones(2, 100_000)
    out = maps.dot(a, b)
    for blocks in (2, 1):
        packed("elementwise/case/dot.cu", {"a": a, "b": b, "out": out, "count": 100_000, "blocks": 2}, blocks)
    with contextlib.suppress(RuntimeError):  # that no kernel ran
        maps.latency_ns(1 << 16, hops=77)
    packed("elementwise/case/latency.cu", {"hops": 77}, blocks=1)


def launch_cat(tensors, dim):
    out, pointers = torch.cat(tensors, dim), [tensor.data_ptr() for tensor in tensors]
    (launch,) = plans.join(tensors, dim, None).table(pointers, 0, None).launches([0, 1], 2)
    launch.run(-1, [*pointers, out.data_ptr()])
    return out


def test_cat(packed):
    a, b = torch.ones(10, 400), torch.ones(10, 800)
    table = {"table.out": launch_cat([a, b], 1), "table.words[0]": a, "table.words[1]": b}
    packed("concat/words.cu", table | {"row.value": 4800, "last_row": 9, "words": 3000, "inputs": 2})
    a, b = torch.ones(5000, 3), torch.ones(5000, 2)
    table = {"table.out": launch_cat([a, b], 1), "table.words[0]": a, "table.words[1]": b}
    packed("concat/tiles.cu", table | {"rows": 5000, "row_bytes": 20, "pieces_at": 16})
    fields = {"out": joins.RUNGS["one element"]([a, b], 1), "out_width": 5, "blocks": 264}
    packed("concat/case/history.cu", fields | {"inputs[1].data": b, "inputs[1].start": 3}, blocks=528)


def test_a_table_too_long_for_a_launch_is_uploaded_first(packed):
    table = launches.Table("words", "", (1, 128, 0), b"", 3000, struct.pack("1001Q", *range(3000, 4001)))
    for launch in table.launches(range(3000), 3000)[:2]:
        launch.run(-1, [*range(3001), 1 << 20])
    words = {"words[2999]": 2999, "words[3999]": 3999}
    packed("concat/upload.cu", {"destination": 1 << 20, "count": 4000} | words, blocks=16)
    packed("concat/upload.cu", {"destination": (1 << 20) + 32000, "count": 1, "words[0]": 4000}, blocks=1)


@pytest.mark.parametrize("splits", [1, 4])
def test_a_half_precision_product(packed, splits):
    operands = tuple(hopper.Operand.of((rows, 1024), (1024, 1)) for rows in (256, 384))
    out, tiling = torch.empty(256, 384, dtype=torch.float16), Tiling(rows=128, consumers=2, splits=splits)
    product = hopper.HalfMatmul(
        (256, 384, 1024), operands, tensor_maps.Matrix(384, 256, 384), out.dtype, tiling, 132, biased=True
    )
    for launch in product.launches(hopper.Slots(*range(5)), out.stride()):
        launch.run(-1, [1600, 3200, 4800, out.data_ptr(), 6400])
    sizes = {"m": 256, "n": 384, "down": 2, "across": 3, "steps": 16, "split_steps": 16 // splits}
    fields = {
        f"problem.{name}": v for name, v in (sizes | {"a.opaque[0]": 1600, "b.opaque[0]": 3200}).items()
    }
    result = {"map.opaque[0]": out} if splits == 1 else {"row_stride": 384, "column_stride": 1}
    packed("gemm/half.cu", fields | result | {"bias": 4800}, blocks=6 * splits)
    if splits > 1:
        packed("gemm/reduce.cu", result | {"out": out, "count": 256 * 384, "n": 384, "splits": 4}, blocks=384)


def test_a_single_precision_product(packed):
    product = split_fp32.SplitMatmul(torch.ones(256, 64), torch.ones(64, 512), 132)
    launch = product._from_parts(128, 64, torch.ones(128, 448))
    launch.run(-1, [0, 0, out := 1 << 20, a_parts := 2 << 20, b_parts := 3 << 20, counters := 4 << 20])
    fields = {"problem.a.opaque[0]": a_parts + 128 * 256, "problem.b.opaque[0]": b_parts + 64 * 256}
    fields |= {"problem.n": 448, "out": out, "row_stride": 448, "column_stride": 1, "risk_limit": 48}
    scales = {"in_row": counters + 4 * (4 + 128), "in_column": counters + 4 * (4 + 2 * 256 + 64)}
    packed("gemm/single.cu", fields | scales | {"risks": counters})


@pytest.mark.slow
def test_a_plan_holds_the_binaries_that_triton_would_launch(monkeypatch):
    monkeypatch.setattr(triton.runtime.driver, "_active", hollow_gpu.triton_driver(H100))
    asked, planned = [], triton_launches.launch
    monkeypatch.setattr(
        triton_launches, "launch", lambda *given, **constants: asked.append((given, constants))
    )
    a, b = torch.ones(300, 301)[:, 1:], torch.ones(300, 512)
    split_fp32.SplitMatmul(a, b, 132).block(slice(0, 300), slice(0, 512), torch.ones(300, 512))
    assert len(asked) == 6
    for (name, blocks, arguments), constants in asked:
        given = dict(arguments)
        for key, value in arguments.items():
            if isinstance(value, triton_launches.Pointer):
                dtype = {"fp32": torch.float32, "fp16": torch.float16, "i32": torch.int32}[value.element]
                given[key] = torch.empty(16, dtype=dtype)[
                    (value.offset + value.shift) % 16 // dtype.itemsize :
                ]
        theirs = triton.jit(getattr(triton_kernels, name).fn).run(
            **given, **constants, grid=None, warmup=True
        )
        ours = planned(name, blocks, arguments, **constants)
        assert ours.kernel.binary("sm_90") == theirs.asm["cubin"], name
        declared = re.findall(r"\.param \.\w+ ", theirs.asm["ptx"])
        assert len(ours.pack(range(6))) == 8 * len(declared) == 8 * ours.kernel.parameters <= 8 * 32
        assert not (theirs.metadata.global_scratch_size or theirs.metadata.profile_scratch_size)


def test_python_hands_the_driver_each_parameters_address(monkeypatch):
    def launch(*arguments):
        addresses = (ctypes.c_uint64 * 3).from_address(arguments[-2])
        seen.extend(ctypes.c_uint64.from_address(address).value for address in addresses)

    seen, stand_in = [], SimpleNamespace(ctxGetCurrent=lambda: 1, launchKernel=launch)
    monkeypatch.setattr(compiler, "cupy", lambda: SimpleNamespace(cuda=SimpleNamespace(driver=stand_in)))
    monkeypatch.setattr(runtime, "current_stream", lambda device: 0)
    kernel = runtime.Kernel("", "", 32, parameters=3, _loaded={0: (1, 1)})
    kernel.launch(0, 1, struct.pack("3Q", 7, 0, 9))
    assert seen == [7, 0, 9]


def test_a_tensor_map_describes_its_matrix(monkeypatch):
    asked = []

    def encode(*arguments):
        asked.append([list(map(int, item)) if isinstance(item, list) else item for item in arguments])
        return driver.CUresult.CUDA_SUCCESS, driver.CUtensorMap()

    monkeypatch.setattr(driver, "cuTensorMapEncodeTiled", encode)
    assert len(tensor_maps.encode.__wrapped__(4096, tensor_maps.Matrix(100, 7, 104), 32)) == 128
    assert asked[0][1:7] == [2, 4096, [100, 7], [208], [64, 32], [1, 1]]


def test_the_plasma(packed):
    model = Plasma(3000, seed=5)
    kicks = {f"kicks[{species}]": kick for species, kick in enumerate(model.kicks.tolist())}
    run = simulations.Streaming(model)
    fields = {"particles": run.particles, "count": 3000, "padded": 3072, "key": model.random_key}
    packed(
        "plasma/load.cu",
        fields | {"spacing": 100 / 3000, "thermal_speeds[1]": float(model.thermal_speeds[1])},
        6,
    )
    fields = {"particles": run.particles, "weights": run._weights, "field": run._field, "pairs": 1536}
    packed("plasma/stream.cu", fields | kicks | {"rounds": 1, "backwards": 0, "release_from": 6}, blocks=6)
    run._solve(run._weights)
    packed("plasma/solve.cu", {"weights": run._weights, "field": run._field, "charge": run._charge}, blocks=1)
    (run := simulations.Resident(model)).run(50)
    packed("plasma/load.cu", {"particles": run.particles})
    packed("plasma/resident.cu", kicks | {"particles": run.particles, "padded": 3072, "steps": 50}, blocks=12)
    records = plasma.as_records(*torch.ones(2, 300, dtype=torch.float64))
    weights = plasma.deposit(records, 40, loop=False)
    packed(
        "plasma/case/reported.cu", {"particles": records, "weights": weights, "count": 300, "cells": 40}, 2
    )
