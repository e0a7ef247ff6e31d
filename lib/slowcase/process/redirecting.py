"""Point a protected program's system calls at its scratch folder."""

import ctypes
import errno
import os
import re
import signal
import socket
import struct
from collections import deque
from contextlib import suppress

from slowcase.process import ptrace, syscalls
from slowcase.process.ptrace import Call
from slowcase.process.scratch import Resolved, Scratch
from slowcase.process.syscalls import PathArgument, Use

JOB_CONTROL = (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
# Another name for an open file or for the working folder. The standard streams are not ours to redirect.
BY_DESCRIPTOR = re.compile(r"/(?:proc/(?:self|thread-self)|dev)/(cwd|fd/(?![012]$)\d+)(/.*)?")
UNIX_FAMILY = struct.pack("H", socket.AF_UNIX)
DT_DIR, DT_REG, DT_LNK = 4, 8, 10


def stop_at_file_calls() -> None:
    """Make this process and its descendants stop for their tracer at each call that names a file."""
    unless = {number: (flags, syscalls.AT_EMPTY_PATH) for number, flags in syscalls.FSTAT_FLAGS.items()}
    ptrace.stop_at(syscalls.STOPPED, unless, syscalls.UNAVAILABLE, syscalls.FIRST_UNKNOWN)


def _use_of_open(flags: int) -> Use:
    if flags & os.O_PATH or flags & os.O_DIRECTORY:  # O_TMPFILE too, whose file has no name
        return Use.READ
    if flags & os.O_CREAT and flags & os.O_EXCL:
        return Use.CREATE
    if flags & os.O_TRUNC:
        return Use.OVERWRITE
    return Use.EDIT if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT) else Use.READ


def _meaning(call: Call, argument: PathArgument) -> tuple[Use, bool]:
    """Return what the call does to this path, and whether it follows a link there."""
    flags = 0 if argument.flags is None else call.arguments[argument.flags]
    if argument.use is Use.OPEN:
        use = _use_of_open(flags)
        return use, use is not Use.CREATE and not flags & os.O_NOFOLLOW
    if call.number == syscalls.RENAMEAT2 and call.arguments[4] & syscalls.RENAME_EXCHANGE:
        return Use.MOVE, False
    if argument.follows_link:
        return argument.use, not flags & syscalls.AT_SYMLINK_NOFOLLOW
    return argument.use, bool(flags & syscalls.AT_SYMLINK_FOLLOW)


def _directory_record(name: str, inode: int, kind: int) -> bytes:
    """Pack a struct linux_dirent64."""
    text = os.fsencode(name) + b"\0"
    size = (struct.calcsize("=QqHB") + len(text) + 7) // 8 * 8
    return (struct.pack("=QqHB", inode, 1, size, kind) + text).ljust(size, b"\0")


def _kind(entry: os.DirEntry[str]) -> int:
    if entry.is_symlink():
        return DT_LNK
    if entry.is_dir():
        return DT_DIR
    return DT_REG if entry.is_file() else 0


class Redirector:
    """Handles each stop of a traced program's threads. A call that it cannot redirect fails."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._memory_of: tuple[int, int] | None = None  # the latest thread, and its memory's descriptor
        self._changed_calls: dict[int, Call] = {}  # by thread
        self._emptied: dict[int, str] = {}  # the file that a thread's call is about to replace
        self._listings: dict[tuple[int, int], deque[bytes]] = {}  # still to be read, by thread and descriptor
        self._socket_folders: dict[str, int] = {}

    def resume(self, thread: int, status: int) -> None:
        """Deal with the stop that `waitpid` has reported, and let the thread go on."""
        event, received = status >> 16, os.WSTOPSIG(status)
        with suppress(ProcessLookupError, FileNotFoundError):  # it has been killed meanwhile
            if event == ptrace.EVENT_SECCOMP:
                self._begin_call(thread)
            elif received == ptrace.CALL_ENDED:
                self._end_call(thread)
            elif event == ptrace.EVENT_STOP and received in JOB_CONTROL:
                ptrace.request(ptrace.LISTEN, thread)
            else:
                if event == ptrace.EVENT_EXEC:
                    self.forget(thread)
                ptrace.request(ptrace.CONTINUE, thread, 0 if event else received)

    def forget(self, thread: int) -> None:
        """Drop what is known of a thread that has ended, or has become another program."""
        self._changed_calls.pop(thread, None)
        self._emptied.pop(thread, None)
        self._close_memory()

    def _close_memory(self) -> None:
        if self._memory_of:
            os.close(self._memory_of[1])
        self._memory_of = None

    def _memory(self, thread: int) -> int:
        if not self._memory_of or self._memory_of[0] != thread:
            self._close_memory()
            self._memory_of = thread, os.open(f"/proc/{thread}/mem", os.O_RDWR)
        return self._memory_of[1]

    def _begin_call(self, thread: int) -> None:
        call = Call(thread, self._memory)
        try:
            if call.number == syscalls.GETCWD:
                self._answer_working_folder(call)
            elif call.number == syscalls.GETDENTS64:
                self._answer_listing(call)
            elif call.number in (syscalls.BIND, syscalls.CONNECT):
                self._redirect_socket(call)
            else:
                for argument in syscalls.PATHS[call.number]:
                    self._redirect_path(call, argument)
        except OSError as error:
            call.answer(-(error.errno or errno.EIO))
        if call.number in syscalls.CHANGE_LINKS:
            self._scratch.forget_links()
        if call.is_changed:
            self._changed_calls[thread] = call
        call.begin()

    def _end_call(self, thread: int) -> None:
        call = self._changed_calls.pop(thread)
        emptied = self._emptied.pop(thread, None)
        if call.end() < 0 and emptied:
            self._scratch.give_back(emptied)
        if call.number in syscalls.CHANGE_LINKS:
            self._scratch.forget_links()
        ptrace.request(ptrace.CONTINUE, thread)

    def _opened(self, call: Call, descriptor: int | None) -> str:
        """Return the real place of the descriptor in that argument, or else of the working folder."""
        number = syscalls.AT_FDCWD if descriptor is None else ctypes.c_int(call.arguments[descriptor]).value
        link = "cwd" if number == syscalls.AT_FDCWD else f"fd/{number}"
        try:
            return os.readlink(f"/proc/{call.thread}/{link}")
        except FileNotFoundError:
            raise OSError(errno.EBADF, link) from None

    def _resolve(self, call: Call, given: str, descriptor: int | None, follows_link: bool) -> Resolved:
        by_descriptor = BY_DESCRIPTOR.fullmatch(given)
        if by_descriptor and (follows_link or by_descriptor[2]):
            target = os.readlink(f"/proc/{call.thread}/{by_descriptor[1]}")
            if os.path.exists(target):  # not a pipe, nor a file with no name
                given = target + (by_descriptor[2] or "")
        if not given.startswith("/"):
            given = f"{self._opened(call, descriptor)}/{given}"
        if not given.startswith("/"):
            raise OSError(errno.ENOTDIR, given)
        seen = self._scratch.as_seen(given)
        path, used_scratch = self._scratch.resolve(seen, follows_link)
        return Resolved(path, used_scratch or seen != given)

    def _place_for(self, call: Call, use: Use, resolved: Resolved) -> str | None:
        """Return where the call must go instead, taking the path first if the call would change it."""
        path, scratch = resolved.path, self._scratch
        if use is Use.READ or not scratch.is_protected(path) or self._changes_nothing(call, use, path):
            return scratch.place(path) if resolved.used_scratch else None
        exists = os.path.lexists(path)
        is_about_the_file = exists and use in (Use.EDIT, Use.OVERWRITE)
        needs_access = path if is_about_the_file else os.path.dirname(path)
        if use is not Use.LABEL and os.path.exists(needs_access) and not os.access(needs_access, os.W_OK):
            raise OSError(errno.EACCES, path)
        keeps_contents = use not in (Use.OVERWRITE, Use.REMOVE)
        if exists and not keeps_contents:
            self._emptied[call.thread] = path
        return scratch.take(path, with_contents=keeps_contents)

    def _changes_nothing(self, call: Call, use: Use, path: str) -> bool:
        """Say whether a call that writes may go to the real path all the same."""
        if use is Use.CREATE:
            makes_a_folder = call.number in (syscalls.MKDIR, syscalls.MKDIRAT)
            return os.path.lexists(path or "/") or (
                makes_a_folder and self._scratch.leads_to_a_shared_folder(path)
            )
        if use in (Use.EDIT, Use.OVERWRITE):  # a pipe or a device holds no data, and a folder is refused
            return os.path.exists(path or "/") and not os.path.isfile(path)
        return False

    def _redirect_path(self, call: Call, argument: PathArgument) -> None:
        use, follows_link = _meaning(call, argument)
        given = "" if argument.path is None else call.text(argument.path)
        if not given:
            self._guard_descriptor(call, use, argument.descriptor)
            return
        # A final slash makes the kernel follow a link, unless that is what is made, moved or removed.
        path = given.rstrip("/") or "/" if use in syscalls.OF_THE_ENTRY else given
        resolved = self._resolve(call, path, argument.descriptor, follows_link)
        if use is Use.LABEL and self._scratch.is_protected(resolved.path) and os.path.isdir(resolved.path):
            call.answer(0)  # a folder's mode or times are not worth a copy of all that it holds
            return
        place = self._place_for(call, use, resolved)
        if place and argument.path is not None:
            ending = "/" if given.endswith("/") else ""
            call.change(argument.path, os.fsencode(place + ending) + b"\0")

    def _guard_descriptor(self, call: Call, use: Use, descriptor: int | None) -> None:
        """Keep a call from changing a real file that the program has opened only to read it."""
        if use not in (Use.LABEL, Use.MOVE) or descriptor is None:
            return
        place = self._opened(call, descriptor)
        is_real = place == self._scratch.as_seen(place) and os.path.exists(place)
        if is_real and not self._scratch.is_shared(place):
            call.answer(0 if use is Use.LABEL else -errno.EXDEV)

    def _redirect_socket(self, call: Call) -> None:
        address = call.read(call.arguments[1], min(ctypes.c_uint(call.arguments[2]).value, ptrace.PAGE))
        given = os.fsdecode(address[len(UNIX_FAMILY) :].partition(b"\0")[0])
        if not address.startswith(UNIX_FAMILY) or not given:
            return
        use = Use.CREATE if call.number == syscalls.BIND else Use.READ
        if place := self._place_for(call, use, self._resolve(call, given, None, use is Use.READ)):
            # A socket's path must fit in 107 bytes, so it goes through a descriptor of ours.
            folder, name = os.path.split(place)
            if folder not in self._socket_folders:
                self._socket_folders[folder] = os.open(folder, os.O_PATH)
            short = f"/proc/{os.getpid()}/fd/{self._socket_folders[folder]}/{name}"
            address = UNIX_FAMILY + os.fsencode(short) + b"\0"
            call.change(1, address)
            call.change(2, len(address))

    def _answer_working_folder(self, call: Call) -> None:
        place = self._opened(call, None)
        if (path := self._scratch.as_seen(place)) != place:
            text = os.fsencode(path) + b"\0"
            if len(text) > call.arguments[1]:
                raise OSError(errno.ERANGE, path)
            call.write(call.arguments[0], text)
            call.answer(len(text))

    def _answer_listing(self, call: Call) -> None:
        """List a real folder in which the program has made changes. The kernel lists all others."""
        folder, descriptor = self._opened(call, 0).rstrip("/"), ctypes.c_int(call.arguments[0]).value
        key = call.thread, descriptor
        if not self._scratch.has_changed(folder) and key not in self._listings:
            return
        with open(f"/proc/{call.thread}/fdinfo/{descriptor}") as facts:
            is_at_the_start = facts.readline().split() == ["pos:", "0"]
        if is_at_the_start:
            self._listings.pop(key, None)
            if self._scratch.has_changed(folder):
                self._listings[key] = self._records_of(folder)
        if key not in self._listings:
            return
        records, data = self._listings[key], bytearray()
        while records and len(data) + len(records[0]) <= ctypes.c_uint(call.arguments[2]).value:
            data += records.popleft()
        call.write(call.arguments[1], bytes(data))
        # Moving the descriptor off its start tells the next call of this listing from a new listing.
        call.change(1, 1)
        call.change(2, os.SEEK_SET)
        call.answer(len(data), instead=syscalls.LSEEK)

    def _records_of(self, folder: str) -> deque[bytes]:
        dots = [_directory_record(name, os.stat(f"{folder}/{name}").st_ino, DT_DIR) for name in (".", "..")]
        entries = self._scratch.entries(folder)
        return deque(dots + [_directory_record(entry.name, entry.inode(), _kind(entry)) for entry in entries])
