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
    with open(path, mode) as file:
        file.write(text)


def read(path):
    with open(path) as file:
        return file.read()


def in_folder(path, text):
    start = os.getcwd()
    os.chdir(path)
    try:
        write("here", "a", text)
        return os.path.relpath(os.getcwd(), start), sorted(os.listdir(".."))[:0], sorted(os.listdir())
    finally:
        os.chdir(start)


def by_descriptor(path, text):
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.close(os.open(text, os.O_CREAT, dir_fd=folder))
        return sorted(os.listdir(folder)), sorted(os.listdir(folder))
    finally:
        os.close(folder)


def everything():
    for folder, folders, files in sorted(os.walk(".")):
        for name in sorted(folders + files):
            path = f"{folder}/{name}"
            mode = os.lstat(path).st_mode
            yield path, stat.S_IFMT(mode), (mode, read(path)) if stat.S_ISREG(mode) else None


MOVES = [
    *(lambda one, other, text, mode=mode: write(one, mode, text) for mode in ("w", "a", "x", "r+")),
    lambda one, other, text: read(one),
    lambda one, other, text: os.unlink(one),
    lambda one, other, text: os.rmdir(one),
    lambda one, other, text: shutil.rmtree(one),
    lambda one, other, text: os.mkdir(one),
    lambda one, other, text: os.rename(one, other),
    lambda one, other, text: os.rename(one, other),
    lambda one, other, text: os.symlink(os.path.basename(other) or "a", one),
    lambda one, other, text: os.link(one, other),
    lambda one, other, text: os.truncate(one, 1),
    lambda one, other, text: os.path.isfile(one) and os.chmod(one, 0o700),
    lambda one, other, text: sorted(os.listdir(one)),
    lambda one, other, text: in_folder(one, text),
    lambda one, other, text: by_descriptor(one, text),
]

if __name__ == "__main__":
    for seed in map(int, sys.argv[1:]):
        os.chdir(str(seed))
        chance = random.Random(seed)
        for turn in range(25):
            number, one, other = chance.randrange(len(MOVES)), chance.choice(NAMES), chance.choice(NAMES)
            try:
                outcome = MOVES[number](one, other, f"t{turn}")
            except OSError:
                outcome = "refused"
            print(seed, number, one, other, outcome)
        print(list(everything()))
        os.chdir("..")
