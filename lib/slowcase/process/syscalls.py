"""The system calls of x86-64 Linux that name a file, and what each does to it."""

from enum import Enum, auto
from typing import NamedTuple

AT_FDCWD = -100
AT_SYMLINK_NOFOLLOW, AT_SYMLINK_FOLLOW, AT_EMPTY_PATH = 0x100, 0x400, 0x1000
RENAME_EXCHANGE = 2


class Use(Enum):
    """What a call does to a path."""

    READ = auto()
    OPEN = auto()  # its flags say whether it writes
    EDIT = auto()  # changes the contents
    OVERWRITE = auto()  # discards the contents
    CREATE = auto()  # fails if it exists
    REMOVE = auto()  # also the target of a rename
    MOVE = auto()  # gives the contents another name
    LABEL = auto()  # changes the mode, owner, times or attributes


class PathArgument(NamedTuple):
    """One path of a call. The numbers are positions among the call's arguments."""

    use: Use
    path: int | None  # None if the call takes only a descriptor
    descriptor: int | None = None  # of the folder that a relative path starts from
    flags: int | None = None
    follows_link: bool = True  # unless the flags say otherwise


def _plain(use: Use, path: int = 0, follows_link: bool = True) -> PathArgument:
    return PathArgument(use, path, follows_link=follows_link)


def _at(use: Use, descriptor: int = 0, flags: int | None = None, follows_link: bool = True) -> PathArgument:
    return PathArgument(use, descriptor + 1, descriptor, flags, follows_link)


def _entry(use: Use, path: int = 0) -> PathArgument:
    return _plain(use, path, follows_link=False)


def _entry_at(use: Use, descriptor: int = 0, flags: int | None = None) -> PathArgument:
    return _at(use, descriptor, flags, follows_link=False)


_LABEL_BY_DESCRIPTOR = PathArgument(Use.LABEL, None, descriptor=0)

LSEEK, CONNECT, BIND, GETCWD, GETDENTS64 = 8, 42, 49, 79, 217
MKDIR, MKDIRAT, NEWFSTATAT, RENAMEAT2, STATX = 83, 258, 262, 316, 332
PATHS: dict[int, list[PathArgument]] = {
    2: [PathArgument(Use.OPEN, 0, flags=1)],  # open
    4: [_plain(Use.READ)],  # stat
    6: [_entry(Use.READ)],  # lstat
    21: [_plain(Use.READ)],  # access
    59: [_plain(Use.READ)],  # execve
    76: [_plain(Use.EDIT)],  # truncate
    80: [_plain(Use.READ)],  # chdir
    82: [_entry(Use.MOVE), _entry(Use.REMOVE, 1)],  # rename
    MKDIR: [_entry(Use.CREATE)],
    84: [_entry(Use.REMOVE)],  # rmdir
    85: [_plain(Use.OVERWRITE)],  # creat
    86: [_entry(Use.MOVE), _entry(Use.CREATE, 1)],  # link
    87: [_entry(Use.REMOVE)],  # unlink
    88: [_entry(Use.CREATE, 1)],  # symlink
    89: [_entry(Use.READ)],  # readlink
    90: [_plain(Use.LABEL)],  # chmod
    91: [_LABEL_BY_DESCRIPTOR],  # fchmod
    92: [_plain(Use.LABEL)],  # chown
    93: [_LABEL_BY_DESCRIPTOR],  # fchown
    94: [_entry(Use.LABEL)],  # lchown
    132: [_plain(Use.LABEL)],  # utime
    133: [_entry(Use.CREATE)],  # mknod
    137: [_plain(Use.READ)],  # statfs
    188: [_plain(Use.LABEL)],  # setxattr
    189: [_entry(Use.LABEL)],  # lsetxattr
    190: [_LABEL_BY_DESCRIPTOR],  # fsetxattr
    191: [_plain(Use.READ)],  # getxattr
    192: [_entry(Use.READ)],  # lgetxattr
    194: [_plain(Use.READ)],  # listxattr
    195: [_entry(Use.READ)],  # llistxattr
    197: [_plain(Use.LABEL)],  # removexattr
    198: [_entry(Use.LABEL)],  # lremovexattr
    199: [_LABEL_BY_DESCRIPTOR],  # fremovexattr
    235: [_plain(Use.LABEL)],  # utimes
    254: [_plain(Use.READ, 1)],  # inotify_add_watch
    257: [_at(Use.OPEN, flags=2)],  # openat
    MKDIRAT: [_entry_at(Use.CREATE)],
    259: [_entry_at(Use.CREATE)],  # mknodat
    260: [_at(Use.LABEL, flags=4)],  # fchownat
    261: [_at(Use.LABEL)],  # futimesat
    NEWFSTATAT: [_at(Use.READ, flags=3)],
    263: [_entry_at(Use.REMOVE)],  # unlinkat
    264: [_entry_at(Use.MOVE), _entry_at(Use.REMOVE, 2)],  # renameat
    265: [_entry_at(Use.MOVE, flags=4), _entry_at(Use.CREATE, 2)],  # linkat
    266: [_entry_at(Use.CREATE, 1)],  # symlinkat
    267: [_entry_at(Use.READ)],  # readlinkat
    268: [_at(Use.LABEL)],  # fchmodat
    269: [_at(Use.READ)],  # faccessat
    280: [_at(Use.LABEL, flags=3)],  # utimensat
    RENAMEAT2: [_entry_at(Use.MOVE), _entry_at(Use.REMOVE, 2)],
    322: [_at(Use.READ, flags=4)],  # execveat
    STATX: [_at(Use.READ, flags=2)],
    439: [_at(Use.READ, flags=3)],  # faccessat2
}
STOPPED = [*PATHS, CONNECT, BIND, GETCWD, GETDENTS64]
OF_THE_ENTRY = (Use.CREATE, Use.REMOVE, Use.MOVE)  # and not of the file that it names
CHANGE_LINKS = {number for number, paths in PATHS.items() if any(path.use in OF_THE_ENTRY for path in paths)}
# With AT_EMPTY_PATH in this argument the call is an fstat, which is frequent and needs no redirecting.
FSTAT_FLAGS = {NEWFSTATAT: 3, STATX: 2}

# These could change a file unseen, so they fail as on an older kernel, and callers use the plain ones.
UNAVAILABLE = [304, 425, 437]  # open_by_handle_at, io_uring_setup and openat2
FIRST_UNKNOWN = 451  # and every call since Linux 6.5
