"""The runner of users' programs: their files, their signals, and what they leave running."""

import os
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from slowcase.process import runner, warden

pytestmark = pytest.mark.usefixtures("elsewhere")
MOVES = Path(__file__).parent / "support/file_moves.py"
PYTHON = [sys.executable, "-S", "-c"]


def protected(command, **options):
    """Return what the command prints."""
    with open(Path.cwd().parent / f"{Path.cwd().name}.output", "w+") as output:
        ending = runner.run(command, timeout=60, protection=runner.Protection(), stdout=output, **options)
        assert ending.status == 0
        output.seek(0)
        return output.read()


def tree(root):
    def facts(path):
        status = path.lstat()
        contents = path.read_bytes() if path.is_file() and not path.is_symlink() else None
        return status.st_mode, status.st_mtime_ns, status.st_nlink, contents

    return {str(path): facts(path) for path in (Path(root), *Path(root).rglob("*"))}


def plant(folder):
    (folder / "d/e").mkdir(parents=True)
    for name in ("a", "b", "d/a", "d/e/a"):
        (folder / name).write_text(f"old {name}")
    (folder / "link").symlink_to("d/a")
    (folder / "dlink").symlink_to("d/e")


def test_a_program_sees_what_it_would_have_and_the_files_stay_as_they_were(monkeypatch):
    seeds = list(map(str, range(int(os.environ.get("SEEDS", 40)))))
    for side in ("plain", "protected"):
        for seed in seeds:
            plant(Path(side, seed))
    command = [sys.executable, "-S", str(MOVES), *seeds]
    wanted = subprocess.run(command, cwd="plain", capture_output=True, text=True, check=True).stdout
    monkeypatch.chdir("protected")
    before = tree(".")
    assert protected(command).splitlines() == wanted.splitlines()
    assert tree(".") == before


def test_sqlite_and_the_shells_tools_write_only_to_the_scratch_folder():
    plant(Path())
    with sqlite3.connect("runs.db") as database:
        database.execute("pragma journal_mode=wal")
        database.execute("create table runs as select 1 as n")
    database.close()
    insert = "import sqlite3; sqlite3.connect('runs.db').executescript('insert into runs values (2)')"
    count = "import sqlite3; print(*sqlite3.connect('runs.db').execute('select count(*) from runs'))"
    line = f"""
        set -e; "$0" -S -c "{insert}"; "$0" -S -c "{count}"
        sed -i s/old/new/ a; cat a; touch b d; chmod -R go-rwx d; exec 7<b; echo through >/dev/fd/7; cat b
        cp /bin/echo made; ./made runs; mv d moved; rm -r moved/e; ls moved
    """
    before = tree(".")
    assert protected(["sh", "-c", line, sys.executable]) == "(2,)\nnew athrough\nruns\na\n"
    assert tree(".") == before


def test_a_static_program_is_protected_too():
    source = '#include <stdio.h>\nint main() { fputs("new", fopen("a", "w")); return rename("b", "c"); }'
    subprocess.run(["cc", "-static", "-xc", "-", "-o", "static"], input=source, text=True, check=True)
    plant(Path())
    before = tree(".")
    assert protected(["sh", "-c", "./static; cat a c"]) == "newold b"
    assert tree(".") == before


def test_a_long_listing_is_whole_while_its_files_are_deleted():
    for number in range(1500):
        Path(f"{number:040}").touch()
    code = "import os; open('new', 'w'); print(sum(not os.unlink(e) for e in os.scandir()), os.listdir())"
    assert protected([*PYTHON, code]) == "1501 []\n"
    assert len(os.listdir()) == 1500


def test_processes_meet_at_a_socket_in_a_deep_new_folder():
    code = """
import os, socket
os.makedirs(folder := "x" * 80)
server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
server.bind(folder + "/s"); server.listen(); client.connect(folder + "/s"); client.send(b"met")
print(server.accept()[0].recv(3))"""
    assert protected([*PYTHON, code]) == "b'met'\n"
    assert os.listdir() == []


def test_caches_are_written_for_real_but_not_one_that_holds_the_project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir("project")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "new/cache"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("HF_HOME", raising=False)
    line = """for folder in $XDG_CACHE_HOME/huggingface/hub/m $XDG_CACHE_HOME/mine; do
        mkdir -p $folder; echo > draft; mv draft $folder/file
    done; echo > kept"""
    protected(["sh", "-c", line])
    assert [str(path.relative_to(tmp_path)) for path in tmp_path.glob("*/**/*") if path.is_file()] == [
        "new/cache/huggingface/hub/m/file"
    ]


def test_experiment_trackers_are_offline(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://localhost:1")
    assert protected(["sh", "-c", "echo $WANDB_MODE $MLFLOW_TRACKING_URI"]) == "offline\n"


def start(line, *, protection="None", forbidden=()):
    """Run a shell line through the runner, in a process that lacks the `forbidden` system calls."""
    code = f"""
from slowcase.process import ptrace, runner
ptrace.stop_at([], {{}}, {list(forbidden)}, 1000)
runner.run(["sh", "-c", {line!r}], timeout=60, protection={protection})"""
    Path("temporary").mkdir()
    return subprocess.Popen(
        [sys.executable, "-c", code],
        env=os.environ | {"TMPDIR": str(Path("temporary").resolve())},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def running_here():
    here = [one for one in psutil.process_iter(["cwd", "status"]) if one.info["cwd"] == str(Path.cwd())]
    return [one for one in here if one.pid != os.getpid() and "forked_jupyter" not in str(one.cmdline())]


def test_it_needs_nothing_that_a_container_forbids():
    mount, pivot_root, unshare, setns, chroot, pidfd_getfd = 165, 155, 272, 308, 161, 438
    forbidden = [mount, pivot_root, unshare, setns, chroot, pidfd_getfd]
    process = start("echo new > a; cat a", protection="runner.Protection()", forbidden=forbidden)
    assert process.communicate() == ("new\n", "")
    assert not Path("a").exists()


@pytest.mark.parametrize(
    ("call", "reason"), [(101, "ptrace is not allowed"), (317, "seccomp is not available")]
)
def test_where_files_cannot_be_protected_the_program_is_not_started(call, reason):
    process = start("echo new > a", protection="runner.Protection()", forbidden=[call])
    assert f"CannotProtect: {reason}" in process.communicate()[1]
    assert not Path("a").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_is_passed_on_once_and_the_program_may_finish_its_save(number):
    code = f"""
import signal, time
def save(*_):
    file = open('model', 'a'); file.write('first half,'); file.flush(); time.sleep(0.5)
    file.write('second half'); file.close(); raise SystemExit
signal.signal({int(number)}, save); print(flush=True); time.sleep(60)"""
    process = start(f'{sys.executable} -S -c "{code}"; true')
    process.stdout.readline()
    process.send_signal(number)
    assert "KeyboardInterrupt" in process.communicate()[1]
    assert Path("model").read_text() == "first half,second half"


def test_a_second_ctrl_c_kills_a_program_that_ignores_the_first():
    process = start("trap '' INT; echo; sleep 60")
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert "Ctrl-C again" in process.stderr.readline()
    time.sleep(0.2)
    process.send_signal(signal.SIGINT)
    process.wait(30)
    assert running_here() == []


@pytest.mark.parametrize("victim", ["slowcase", "the warden"])
def test_a_kill_leaves_no_process_no_change_and_no_scratch_folder(victim):
    Path("a").write_text("old")
    line = "env -i setsid sleep 60 & echo; while :; do echo new > a; done"
    process = start(line, protection="runner.Protection()")
    process.stdout.readline()
    (process if victim == "slowcase" else psutil.Process(process.pid).children()[0]).kill()
    process.communicate(timeout=30)  # which waits for all that hold its output
    assert (Path("a").read_text(), os.listdir("temporary")) == ("old", [])


def test_a_time_limit_ends_a_daemon_too():
    ending = runner.run(["sh", "-c", "env -i setsid sleep 60 & sleep 60"], timeout=0.2)
    assert (ending.timed_out, running_here()) == (True, [])


@pytest.mark.slow
def test_a_program_that_ignores_the_time_limit_is_killed():
    ending = runner.run(["sh", "-c", "trap '' TERM; sleep 60"], timeout=0.2)
    assert (ending.timed_out, ending.status, running_here()) == (True, -signal.SIGKILL, [])
    assert ending.wall_ns > 1e9 * warden.GRACE_SECONDS
