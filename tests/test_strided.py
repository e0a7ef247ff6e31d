"""`transform`'s kernels for any strides: emulated, with every access checked, and compiled."""

import random
import re
from collections import Counter

import emulator
import pytest
import torch
import transform_cases

import slowcase as sc
from slowcase_kernels.common.calls import Call
from slowcase_kernels.elementwise import planning


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(planning, "sticky_stretch", lambda device: None)


def launch_of(expression, out=None, **operands):
    (launch,) = planning.plan(expression, list(operands), Call(list(operands.values()), 0, out)).launches
    return launch


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 240), marks=pytest.mark.slow)], ids=str)
def test_each_element_is_written_once_from_the_right_places(seeds):
    seen = Counter()
    for seed in seeds:
        (a, b), rng = transform_cases.case(seed), random.Random(seed)
        want = a * b - a
        out = transform_cases.tensor(rng, want.shape, want.dtype, "cpu", rng.choice(transform_cases.KINDS))
        launch = launch_of("a * b - a", out, a=a, b=b)
        if launch.kernel.name != "transform":  # whose loads the emulator does not see
            emulator.checked([launch], [a, b], out)
            # On a CPU torch does not round a tensor of no dimensions to the result's type.
            assert torch.equal(out, a.to(want.dtype) * b.to(want.dtype) - a.to(want.dtype)), seed
            seen.update(
                [launch.kernel.name, *re.findall(r"RAGGED 1|OUT_MODE \w+|REPEATED", launch.kernel.prelude)]
            )
    assert len(seen) == 6, seen


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


MODELS_OWN = {
    "a bias": ("strided", "a + b", meta(16, 1024, 768), meta(768)),
    "a norm's scale": (
        "strided",
        "a * b",
        meta(8, 2048, 2048, dtype=torch.float32),
        meta(8, 2048, 1).float(),
    ),
    "rotary": ("strided", "a * b", meta(8, 2048, 32, 64).transpose(1, 2), meta(1, 1, 2048, 64)),
    "half of each row": ("strided", "-a * b", meta(8, 2048, 32, 64)[..., 32:], 2),
    "a gate on each channel": ("strided", "a * b", meta(256, 28, 28, 240), meta(256, 1, 1, 240)),
    "windows of 49": ("strided", "a + b", meta(16384, 3, 49, 49), meta(1, 3, 49, 49)),
    "a transpose": ("turned", "a + b", meta(8192, 8192), meta(8192, 8192).T),
    "channels last": ("turned", "a + b", meta(64, 96, 56, 56), meta(64, 56, 56, 96).permute(0, 3, 1, 2)),
}


@pytest.mark.parametrize("arch", [pytest.param("sm_80", marks=pytest.mark.slow), "sm_90"])
@pytest.mark.parametrize("name", MODELS_OWN)
def test_real_shapes_get_whole_words_with_no_division_or_spill(name, arch):
    stem, expression, a, b = MODELS_OWN[name]
    kernel = launch_of(expression, a=a, b=b).kernel
    code = sc.disassemble(kernel, arch)
    assert (kernel.name, code["local_bytes"]) == (f"transform_{stem}", 0)
    assert "16" in code["loads"] and "16" in code["stores"]
    assert not re.search(r"I2F\S*\.RP|FFMA", " ".join(code["instructions"]))


def test_offsets_past_two_billion_take_64_bits():
    small, large = (
        launch_of("a + b", a=meta(rows, 4096), b=meta(4096)).kernel for rows in (1 << 17, 1 << 20)
    )
    assert ("Index u32" in small.prelude, "Index u64" in large.prelude) == (True, True)
