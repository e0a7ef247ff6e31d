"""Start each Jupyter kernel as a fork of a process that has done the imports, which take seconds.

Everything else is real: papermill, the sockets, ipykernel and our extension.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from functools import cache

import psutil

draws_figures = True  # a third of a replay's time
_HERE = os.path.abspath(__file__)
_starting = threading.Lock()


@cache
def _server():
    """Start the process that kernels are forked from, once."""
    variables = os.environ | {
        "MPLBACKEND": "module://matplotlib_inline.backend_inline",
        "OMP_NUM_THREADS": "1",
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(
        [sys.executable, __file__, str(draws_figures)], env=variables, cwd="/", text=True, **pipes
    )


class Process:
    """A forked kernel, with as much of Popen's interface as jupyter_client uses."""

    stdin = stdout = stderr = None

    def __init__(self, command, env, cwd, stdout, **_):
        arguments = command[command.index("-f") :]
        variables = {"COMMAND": str(os.getpid()), **env}
        request = json.dumps([arguments, variables, str(cwd), os.path.abspath(stdout.name)])
        with _starting:
            print(request, file=_server().stdin, flush=True)
            self.pid = int(_server().stdout.readline())

    def poll(self):
        """Return None while the kernel runs, and then 0."""
        return None if psutil.pid_exists(self.pid) else 0

    def wait(self):
        """Return at once, since the server is the kernel's parent."""
        return 0

    def send_signal(self, number):
        """Send the kernel a signal."""
        os.kill(self.pid, number)

    def kill(self):
        """End the kernel."""
        self.send_signal(signal.SIGKILL)


def _become_kernel(arguments, variables, folder, log):
    from ipykernel.kernelapp import launch_new_instance

    os.setsid()
    print(os.getpid(), flush=True)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    sys.path[:0] = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    del sys.modules["__main__"].__file__  # or it would count as the user's code
    sys.modules["torch"].seed()
    if machine := variables.get("SIMULATED_MACHINE"):
        sys.path.append(os.path.dirname(_HERE))
        import simulated_lab

        simulated_lab.install(machine)
    launch_new_instance(arguments)


def _serve():
    """Do the imports, and then fork a kernel for each line of input."""
    import gc

    import ipykernel.debugger
    import ipykernel.kernelapp  # noqa: F401

    import slowcase.lab.lab

    if sys.argv[1] == "False":
        slowcase.plots._png = lambda *_, **__: b""

    gc.freeze()
    del sys.path[0]  # this folder
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that kernels that have ended vanish
    for line in sys.stdin:
        if not os.fork():
            try:
                _become_kernel(*json.loads(line))
            finally:
                os._exit(0)


if __name__ == "__main__":
    _serve()
