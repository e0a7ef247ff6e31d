"""Make seeded random changes in the working folder, and print all that a program could see of them."""

import os
import random
import shutil
import stat
import sys

NAMES = [
    "a",
    "b",
    "d",
    "d/a",
    "d/b",
    "d/e",
    "d/e/a",
    "link",
    "dlink",
    "dlink/a",
    "n",
    "n/a",
    "n/e",
    "d/../a",
    "n/",
]


def write(path, mode, text):
    """Write text to a file that is opened in this mode."""
    with open(path, mode) as file:
        file.write(text)


def read(path):
    """Return a file's text."""
    with open(path) as file:
        return file.read()


def in_folder(path, text):
    """Write a file from inside a folder, and return what can be seen from there."""
    start = os.getcwd()
    os.chdir(path)
    try:
        write("here", "a", text)
        return os.path.relpath(os.getcwd(), start), sorted(os.listdir(".."))[:0], sorted(os.listdir())
    finally:
        os.chdir(start)


def by_descriptor(path, text):
    """Create a file through a folder's descriptor, and list that folder twice."""
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.close(os.open(text, os.O_CREAT, dir_fd=folder))
        return sorted(os.listdir(folder)), sorted(os.listdir(folder))
    finally:
        os.close(folder)


def everything():
    """Yield each path under the working folder, with its type, and a file's mode and text."""
    for folder, folders, files in sorted(os.walk(".")):
        for name in sorted(folders + files):
            path = f"{folder}/{name}"
            mode = os.lstat(path).st_mode
            yield path, stat.S_IFMT(mode), (mode, read(path)) if stat.S_ISREG(mode) else None


MOVES = [
    *(lambda path, other, text, mode=mode: write(path, mode, text) for mode in ("w", "a", "x", "r+")),
    lambda path, other, text: read(path),
    lambda path, other, text: os.unlink(path),
    lambda path, other, text: os.rmdir(path),
    lambda path, other, text: shutil.rmtree(path),
    lambda path, other, text: os.mkdir(path),
    lambda path, other, text: os.rename(path, other),
    lambda path, other, text: os.rename(path, other),
    lambda path, other, text: os.symlink(os.path.basename(other) or "a", path),
    lambda path, other, text: os.link(path, other),
    lambda path, other, text: os.truncate(path, 1),
    lambda path, other, text: os.path.isfile(path) and os.chmod(path, 0o700),
    lambda path, other, text: sorted(os.listdir(path)),
    lambda path, other, text: in_folder(path, text),
    lambda path, other, text: by_descriptor(path, text),
]

if __name__ == "__main__":
    for seed in map(int, sys.argv[1:]):
        os.chdir(str(seed))
        chance = random.Random(seed)
        for turn in range(25):
            number = chance.randrange(len(MOVES))
            path = chance.choice(NAMES)
            other = chance.choice(NAMES)
            try:
                outcome = MOVES[number](path, other, f"t{turn}")
            except OSError:
                outcome = "refused"
            print(seed, number, path, other, outcome)
        print(list(everything()))
        os.chdir("..")
