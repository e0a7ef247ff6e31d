import errno
import shutil

import pytest

from slowcase_kernels.common import compiler, disk_cache


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    builds = []

    def run():
        path = disk_cache.cached_file(str(tmp_path), ".bin", lambda p: builds.append(p.write_bytes(b"code")))
        assert path.read_bytes() == b"code"
        return path, len(builds)

    return run


@pytest.mark.parametrize("damaged", [b"", b"co", bytes(4)])
def test_a_damaged_file_is_built_again(fetch, damaged):
    assert fetch() == fetch()
    fetch()[0].write_bytes(damaged)
    assert [fetch()[1], fetch()[1]] == [2, 2]


def test_a_file_in_the_folders_place_is_left_alone(fetch, tmp_path):
    (tmp_path / "slowcase").write_text("mine")
    assert [fetch()[1], fetch()[1], (tmp_path / "slowcase").read_text()] == [1, 1, "mine"]


def test_a_full_disk_is_done_without(fetch, tmp_path, monkeypatch):
    def copy(source, folder, copy=shutil.copy):
        if str(tmp_path) in folder:
            raise OSError(errno.ENOSPC, "No space left on device")
        return copy(source, folder)

    monkeypatch.setattr(shutil, "copy", copy)
    assert not fetch()[0].is_relative_to(tmp_path)


def test_a_failed_link_names_the_missing_library():
    with pytest.raises(NotImplementedError, match="absent_library"):
        compiler.built(["c++", "-labsent_library"], "int main() {}", ".cpp", "", "")
