"""The files as a protected program sees them: the real ones, overlaid with its own changes.

Before the program changes a path, that path is *taken*: it is copied into the scratch folder, and from then
on it and everything under it live only there. So a deleted file is one that was taken and is no longer
there. Paths are absolute strings, and the root is the empty string.
"""

import errno
import os
import shutil
from collections.abc import Iterable
from typing import NamedTuple

KERNELS_OWN = ("/proc/", "/sys/", "/dev/")
SHARED_MEMORY = "/dev/shm/"
MOST_LINKS = 40  # in one path, as in Linux


class Resolved(NamedTuple):
    """A path with no links or dots in it, and whether the way there led through the scratch folder."""

    path: str
    used_scratch: bool


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


class Scratch:
    """Keeps a program's changes in `folder`. Those under the `shared` folders are made for real."""

    def __init__(self, folder: str, shared: Iterable[str]) -> None:
        self._root = f"{folder}/files"
        self._shared = tuple(f"{path}/" for path in shared)
        self._taken: set[str] = set()
        self._taken_names: dict[str, set[str]] = {}  # by the real folder that they are in
        self._resolved_folders: dict[str, Resolved] = {}
        # What is new in there is memory that processes share. What was there before may be a user's file.
        self._files_in_memory = set(os.listdir(SHARED_MEMORY)) if os.path.isdir(SHARED_MEMORY) else set()
        self._full_folder = f"{folder}/full"
        os.makedirs(f"{self._full_folder}/entry")
        os.mkdir(self._root)

    def is_taken(self, path: str) -> bool:
        """Say whether the path, or a folder above it, lives in the scratch folder."""
        while path and path not in self._taken:
            path = path.rpartition("/")[0]
        return bool(path)

    def is_shared(self, path: str) -> bool:
        """Say whether the path is a cache, a device or shared memory, which the program may really change."""
        if f"{path}/".startswith(self._shared) or "/__pycache__/" in f"{path}/":
            return True
        if path.startswith(SHARED_MEMORY):
            return path.split("/")[3] not in self._files_in_memory
        return path.startswith(KERNELS_OWN)

    def is_protected(self, path: str) -> bool:
        """Say whether the path must be taken before the program changes it."""
        return not self.is_taken(path) and not self.is_shared(path)

    def leads_to_a_shared_folder(self, path: str) -> bool:
        """Say whether a shared folder lies under the path, which must then be made for real."""
        return any(folder.startswith(f"{path}/") for folder in self._shared)

    def place(self, path: str) -> str:
        """Return where the path's contents really are."""
        return self._root + path if self.is_taken(path) else path or "/"

    def as_seen(self, place: str) -> str:
        """Return the path by which the program knows a real place."""
        return place.removeprefix(self._root) if place.startswith(f"{self._root}/") else place

    def forget_links(self) -> None:
        """Drop what `resolve` remembers, since a link may have changed."""
        self._resolved_folders.clear()

    def resolve(self, path: str, follows_link: bool, links: int = 0) -> Resolved:
        """Follow the path as the kernel would. `follows_link` says whether to follow its last part too."""
        if not path:
            return Resolved("", used_scratch=False)
        if links > MOST_LINKS:
            raise _error(errno.ELOOP)
        parent, _, name = path.rpartition("/")
        if parent not in self._resolved_folders:
            self._resolved_folders[parent] = self.resolve(parent, True, links)
        folder, used_scratch = self._resolved_folders[parent]
        if name == ".." and not os.path.isdir(self.place(folder)):
            raise _error(errno.ENOENT)
        if name in ("", "."):
            return Resolved(folder, used_scratch)
        if name == "..":
            return Resolved(folder.rpartition("/")[0], used_scratch)
        path = f"{folder}/{name}"
        place = self.place(path)
        used_scratch = used_scratch or place != path
        # The links in /proc mean something else to each process.
        if not follows_link or path.startswith("/proc/") or not os.path.islink(place):
            return Resolved(path, used_scratch)
        target = self.resolve(os.path.join(f"{folder}/", os.readlink(place)), True, links + 1)
        return Resolved(target.path, used_scratch or target.used_scratch)

    def has_changed(self, folder: str) -> bool:
        """Say whether a real folder's own entries differ from what the program should see."""
        return folder in self._taken_names and not self.is_taken(folder)

    def entries(self, folder: str) -> list[os.DirEntry[str]]:
        """List a real folder as the program sees it."""
        taken = self._taken_names.get(folder, set())
        entries = [entry for entry in os.scandir(folder or "/") if entry.name not in taken]
        if taken:
            entries += [entry for entry in os.scandir(self._root + folder) if entry.name in taken]
        return entries

    def take(self, path: str, with_contents: bool) -> str:
        """Move a protected path into the scratch folder, and return its place there."""
        folder, _, name = path.rpartition("/")
        if not os.path.isdir(folder or "/"):
            raise _error(errno.ENOTDIR if os.path.lexists(folder) else errno.ENOENT)
        place = self._root + path
        os.makedirs(self._root + folder, exist_ok=True)
        if os.path.isdir(path) and not os.path.islink(path):
            if not with_contents and self.entries(path):
                return self._full_folder  # on which the kernel refuses the call, as it would have
            os.makedirs(place, exist_ok=True)
            for child in set(os.listdir(path)) - self._taken_names.get(path, set()):
                self.take(f"{path}/{child}", with_contents=True)
        elif os.path.islink(path) or (with_contents and os.path.isfile(path)):
            shutil.copy2(path, place, follow_symlinks=False)
        elif os.path.exists(path):
            os.close(os.open(place, os.O_CREAT | os.O_TRUNC | os.O_WRONLY, os.stat(path).st_mode))
        self._taken.add(path)
        self._taken_names.setdefault(folder, set()).add(name)
        return place

    def give_back(self, path: str) -> None:
        """Let the real file show again, after a call that was to replace its contents has failed."""
        if path in self._taken and os.path.isfile(self._root + path):
            folder, _, name = path.rpartition("/")
            os.unlink(self._root + path)
            self._taken.remove(path)
            self._taken_names[folder].remove(name)
