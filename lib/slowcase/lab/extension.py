"""The IPython extension that the command loads into each kernel. It must import nothing heavy."""

import ctypes
import signal
import sys
from pathlib import Path
from typing import Any

from ipykernel.iostream import OutStream

from slowcase.lab import used_files

PR_SET_PDEATHSIG = 1


def load_ipython_extension(shell: Any) -> None:
    """Make the kernel end with the command, note the files that it uses, and shut down promptly."""
    if sys.platform == "linux":  # or a hung kernel would keep its GPU after a kill -9 of the command
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    sys.meta_path.insert(0, used_files.ImportClock)
    used_files.update(used_files.device_code_in(Path.cwd()))
    shell.events.register("post_run_cell", lambda _: used_files.update())
    shut_down = shell.kernel.do_shutdown

    def shut_down_promptly(restart: bool) -> Any:
        # ipykernel 7.4 often flushes after its output thread has stopped, and then waits until it is killed.
        # By now every cell's output has been delivered.
        OutStream.flush = lambda _: None  # type: ignore[method-assign]
        return shut_down(restart)

    shell.kernel.do_shutdown = shut_down_promptly
