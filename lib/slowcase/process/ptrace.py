"""Stop a process at chosen system calls, and read or change them: seccomp and ptrace on x86-64 Linux."""

import ctypes
import errno
import os
import struct
from collections.abc import Callable, Iterable, Mapping

WAIT_FOR_THREADS_TOO = 0x40000000  # __WALL
CONTINUE, GET_REGISTERS, SET_REGISTERS, UNTIL_THE_CALL_ENDS, SEIZE, LISTEN = 7, 12, 13, 24, 0x4206, 0x4208
EVENT_EXEC, EVENT_SECCOMP, EVENT_STOP = 4, 7, 128
CALL_ENDED = 0x85  # SIGTRAP, with the bit that PTRACE_O_TRACESYSGOOD adds
# TRACESYSGOOD, TRACEFORK, TRACEVFORK, TRACECLONE, TRACEEXEC, TRACESECCOMP, and EXITKILL: if the tracer
# dies, so does the program, which therefore never runs unprotected.
OPTIONS = 0x1 | 0x2 | 0x4 | 0x8 | 0x10 | 0x80 | 0x100000

# Classic BPF, over struct seccomp_data.
LOAD, IF_EQUAL, IF_AT_LEAST, IF_BITS, RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
NUMBER_AT, ARCHITECTURE_AT, ARGUMENTS_AT = 0, 4, 16
ALLOW, TRACE, FAIL_AS_UNKNOWN = 0x7FFF0000, 0x7FF00000, 0x00050000 | errno.ENOSYS
X86_64 = 0xC000003E
SECCOMP, SET_FILTER, NO_NEW_PRIVILEGES = 317, 1, 38
KEEP_SPECULATION = 4  # or older kernels would slow the program down with their Spectre mitigations

RED_ZONE = 128  # bytes under the stack pointer that a function may be using
PAGE = 4096

libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def request(kind: int, thread: int, data: int = 0) -> None:
    """Make one request of ptrace."""
    _checked(libc.ptrace(kind, thread, None, ctypes.c_void_p(data)))


def stop_at(
    numbers: Iterable[int], unless: Mapping[int, tuple[int, int]], unavailable: Iterable[int], limit: int
) -> None:
    """Make this process and its descendants stop for their tracer at the calls with these `numbers`.

    `unless` gives, for some calls, an argument and the bits in it with which they need not stop.
    The `unavailable` calls, those from `limit` on, and those of other architectures fail with ENOSYS.
    """
    fail = (RETURN, 0, 0, FAIL_AS_UNKNOWN)
    allow = (RETURN, 0, 0, ALLOW)
    trace = (RETURN, 0, 0, TRACE)
    # An instruction is its code, how many to skip if true, how many if false, and its operand.
    program = [(LOAD, 0, 0, ARCHITECTURE_AT), (IF_EQUAL, 1, 0, X86_64), fail]
    program += [(LOAD, 0, 0, NUMBER_AT), (IF_AT_LEAST, 0, 1, limit), fail]
    for number in unavailable:
        program += [(IF_EQUAL, 0, 1, number), fail]
    for number, (argument, bits) in unless.items():
        program += [(IF_EQUAL, 0, 4, number), (LOAD, 0, 0, ARGUMENTS_AT + 8 * argument)]
        program += [(IF_BITS, 0, 1, bits), allow, trace]
    for number in numbers:
        program += [(IF_EQUAL, 0, 1, number), trace]
    program.append(allow)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    _checked(libc.prctl(NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    described = struct.pack("HP", len(program), ctypes.addressof(code))
    _checked(libc.syscall(SECCOMP, SET_FILTER, KEEP_SPECULATION, described))


class Call:
    """A system call at which a thread has stopped. `memory` opens a thread's /proc/TID/mem."""

    # Positions in struct user_regs_struct.
    _ARGUMENTS = (14, 13, 12, 7, 9, 8)
    _RESULT, _NUMBER, _STACK = 10, 15, 19
    _Registers = ctypes.c_long * 27

    def __init__(self, thread: int, memory: Callable[[int], int]) -> None:
        self.thread = thread
        self._memory = memory
        self._registers = self._Registers()
        request(GET_REGISTERS, thread, ctypes.addressof(self._registers))
        self.number: int = self._registers[self._NUMBER]
        self.arguments: list[int] = [self._registers[position] for position in self._ARGUMENTS]
        self.is_changed = False
        self._free_stack = self._registers[self._STACK] - RED_ZONE
        self._result: int | None = None

    def read(self, address: int, size: int) -> bytes:
        """Read the program's memory."""
        return os.pread(self._memory(self.thread), size, address)

    def write(self, address: int, data: bytes) -> None:
        """Write to the program's memory."""
        os.pwrite(self._memory(self.thread), data, address)

    def text(self, argument: int) -> str:
        """Read the string that an argument points to. A null pointer gives an empty one."""
        if not self.arguments[argument]:
            return ""
        return os.fsdecode(self.read(self.arguments[argument], PAGE).partition(b"\0")[0])

    def change(self, argument: int, value: int | bytes) -> None:
        """Replace an argument by a number, or by a pointer to these bytes."""
        if isinstance(value, bytes):
            self._free_stack -= len(value)
            self.write(self._free_stack, value)
            value = self._free_stack
        self._registers[self._ARGUMENTS[argument]] = value
        self.is_changed = True

    def answer(self, result: int, instead: int = -1) -> None:
        """Make the call return `result`. The kernel does nothing, or else the call numbered `instead`."""
        self._registers[self._NUMBER] = instead
        self._result = result
        self.is_changed = True

    def begin(self) -> None:
        """Let the call go ahead. If it was changed, the thread stops again at its end, for `end`."""
        if self.is_changed:
            request(SET_REGISTERS, self.thread, ctypes.addressof(self._registers))
        request(UNTIL_THE_CALL_ENDS if self.is_changed else CONTINUE, self.thread)

    def end(self) -> int:
        """Put the arguments back, since compiled code counts on them, and return the call's result."""
        request(GET_REGISTERS, self.thread, ctypes.addressof(self._registers))
        for position, value in zip(self._ARGUMENTS, self.arguments, strict=True):
            self._registers[position] = value
        if self._result is not None:
            self._registers[self._RESULT] = self._result
        request(SET_REGISTERS, self.thread, ctypes.addressof(self._registers))
        return int(self._registers[self._RESULT])
