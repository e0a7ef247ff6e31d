"""A profile of one program names the causes that `explain` would."""

import runpy

import pytest
import torch

import slowcase as sc

pytest.importorskip("cupy")
TRANSPOSE = """
import cupy, torch

SOURCE = '''extern "C" __global__ void turn(float* out, const float* in, int n) {
    __shared__ float tile[32][PITCH];
    int x = threadIdx.x, y = threadIdx.y, left = 32 * blockIdx.x, top = 32 * blockIdx.y;
    for (int j = y; j < 32; j += 8) tile[j][x] = in[(top + j) * n + left + x];
    __syncthreads();
    for (int j = y; j < 32; j += 8) out[(left + j) * n + top + x] = tile[x][j];
}'''
kernel = cupy.RawKernel(SOURCE, "turn")
x, out = torch.randn(2, 8192, 8192, device="cuda")


def step():
    kernel((256, 256), (32, 8), (out.data_ptr(), x.data_ptr(), 8192))
    return out


if __name__ == "__main__":
    for _ in range(40):
        step()
"""


@pytest.mark.parametrize("as_a_script", [False, True])
@pytest.mark.parametrize("pitch", [32, 33])
def test_bank_conflicts_are_named_in_a_function_and_in_a_script(pitch, as_a_script, tmp_path):
    (script := tmp_path / "turning.py").write_text(TRANSPOSE.replace("PITCH", str(pitch)))
    profile = sc.profile(script if as_a_script else runpy.run_path(script)["step"])
    conflicts = [finding.where for finding in profile.findings if finding.kind == "bank conflicts"]
    assert conflicts == (["source:6"] if pitch == 32 else []), repr(profile)


def test_duplicate_indices_are_named():
    sums, values = torch.zeros(1000, 64, device="cuda"), torch.randn(65536, 64, device="cuda")
    index = torch.randint(0, 4, (65536,), device="cuda")
    profile = sc.profile(lambda: sums.index_put((index,), values, accumulate=True))
    assert profile.findings[0].kind == "serialized duplicates", profile


def test_the_same_waits_cost_about_the_same_in_a_profile_and_in_an_explanation():
    x = torch.randn(1 << 22, device="cuda")

    def waiting():
        return [(x * n).sum().item() for n in range(30)]

    (alone, *_), (raced, *_) = sc.profile(waiting).findings, sc.race({"waiting": waiting}).explain().causes
    assert alone.kind == raced.kind
    assert alone.us == pytest.approx(raced.us, rel=0.5)


def test_patch_is_raced_as_a_remedy_and_left_off():
    parts = [torch.randn(4096, 1001 + n, device="cuda", dtype=torch.bfloat16) for n in range(16)]
    profile = sc.profile(lambda: torch.cat(parts, 1))
    (row,) = profile.verify(only="patch()").table.itertuples()
    assert (row.status, row.verdict) == ("ok", "faster"), row
    assert set(sc.profile(lambda: torch.cat(parts, 1)).kernels.kernel) == set(profile.kernels.kernel)
