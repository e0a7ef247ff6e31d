"""Which edits a replay notices, and what it then does."""

import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import torch
from nbclient import NotebookClient
from small_notebooks import notebook, page, rows

from slowcase.casebook import catalog, fingerprints, protocols, recording, staleness
from slowcase.cli import main

pytestmark = pytest.mark.usefixtures("elsewhere")
PARAMETERS = "source = 'auto'\nwidth = 4\nsizes = [3, 5]\ntitle = 'a'\nkind = float"
CELLS = [
    "import torch, slowcase as sc\nfrom package.mykernel import theirs\nlab = sc.Lab('mine', source)",
    """
contenders = {"torch": torch.neg, "theirs": theirs}
contenders["entry"] = lambda x: x * -1  # a remark
if True:
    def branch(x):
        "A docstring."
        return 0 - x
def entered(function):
    contenders["decorated"] = function
@entered
def decorated(x): return -x.clone()
model = torch.nn.Sequential(torch.nn.Linear(2, width))
model.append(torch.nn.ReLU())
torch.set_default_dtype(torch.float32)
%time text = open("more/kernel.cu").read()
lab.say(f"Some prose about {title}.")
""",
    "cases = {'n': sizes}\n"
    "result = lab.race('a', contenders, lambda n: model(torch.randn(n, 2)).detach(), cases, budget=0.001)",
    "print(title, result.table.time_us[0])",
]
FILES = {
    "package/mykernel.py": "def theirs(x):\n    return -x  # in a module\n",
    "more/kernel.cu": '// device code\nchar* text = "//a";\n',
}


def write(old="", new=""):
    assert old in "".join([PARAMETERS, *CELLS, *FILES.values()])
    for name, text in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text.replace(old, new))
    return notebook(
        "mine", *(cell.replace(old, new) for cell in CELLS), parameters=PARAMETERS.replace(old, new)
    )


@pytest.fixture(scope="module")
def kept():
    return {}


@pytest.fixture
def book(kept):
    """Recorded once for all the tests."""
    path = Path("data/runs/mine/x.json")
    if not kept:
        assert main(["record", write(), "--label", "x", "--out", "first"]) == 0
        kept["text"] = path.read_text()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(kept["text"])
    return write()


def provenance():
    return " ".join(part.get_text() for part in page("mine").select(".provenance"))


@pytest.mark.parametrize(
    ("old", "new", "what"),
    [
        ("x * -1", "x * -1.0", "notebook"),
        ("0 - x", "0 - x + 0", "notebook"),
        ("-x.clone()", "-x", "notebook"),
        ("@entered\n", "", "notebook"),
        ("ReLU", "Tanh", "notebook"),
        ("torch.float32", "torch.float64", "notebook"),
        ("kind = float", "kind = int", "notebook"),
        (".read()", ".read(9)", "notebook"),
        ("{title}", "{model.double()}", "notebook"),
        ("import torch,", "import numpy as torch,", "notebook"),
        ("-x  # in", "-x + 0  # in", "package/mykernel.py"),
        ('"//a"', '"//b"', "more/kernel.cu"),
        ("a remark", "another", None),
        ("A docstring.", "Reworded.", None),
        ("Some prose about {title}", "{width} words", None),
        ("lab.say(", "lab.say('More.')\nlab.say(", None),
        ("x * -1", "(\n  x*-1\n)", None),
        ("in a module", "reworded", None),
        ("// device code", "/* two\nlines */", None),
        ("print(title,", "model = None; print(", None),
    ],
)
def test_any_edit_of_the_code_before_a_measurement_makes_it_stale_and_no_other(old, new, what, book, capsys):
    main(["list", write(old, new)])
    listed = capsys.readouterr().out
    assert f"stale ({what} changed)" in listed if what else "stale" not in listed


def test_what_a_compiler_generated_is_not_the_users_code(monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(Path("moved").resolve()))
    generate = "from torch._inductor.codecache import PyCodeCache\nmade = PyCodeCache.load('one = 1')"
    measure = "import slowcase as sc\nsc.Lab('mine', source).probe('one', lambda: made.one)"
    book = notebook("mine", generate, measure, parameters="source = 'auto'")
    assert main(["record", book, "--label", "x"]) == 0
    assert list(Path("moved").rglob("*.py"))
    assert recording.read(Path("data/runs/mine/x.json")).sources == {}


def test_an_edited_contender_runs_live_on_a_cpu_or_is_marked_and_a_new_name_still_replays(book):
    assert main(["run", write("a remark", "another")]) == 0
    assert provenance().startswith("Replayed") and "stale" not in provenance()
    assert main(["run", write("-x  # in", "-x + 0  # in")]) == 0
    assert provenance().startswith("Measured live")
    assert main(["run", write("model", "network"), "--source", "x"]) == 0
    assert "stale: notebook changed" in provenance() and "stale" in page("index").get_text()


def test_a_gpus_recording_is_not_replaced_by_a_cpus_times(book):
    path = Path("data/runs/mine/x.json")
    path.write_text(path.read_text().replace('"arch":null', '"arch":"sm_90"'))
    assert main(["run", write("0 - x", "1 - x")]) == 0
    assert "The recording is stale" in provenance()
    assert main(["run", write(), "-p", "width", "5"]) == 1


def test_a_sweep_never_shows_one_time_for_several_widths(book):
    Path("grid.yaml").write_text("width: [4, 9]")
    assert main(["run", book, "--sweep", "grid.yaml", "--source", "x"]) == 1
    recorded, other = rows(page("index").table)
    assert (recorded["status"], other["torch (µs)"]) == ("done", "")
    assert "was made with width=4" in other["status"]
    assert main(["run", book, "--sweep", "grid.yaml"]) == 0
    assert "Measured live" in page("index").get_text()


@pytest.mark.parametrize(
    ("old", "new", "values", "free", "refused"),
    [
        ("", "", {"title": "b", "sizes": [5]}, [], []),
        ("", "", {"sizes": [5, 7], "width": 2}, [], ["width", "sizes"]),
        ("", "", {"width": 2}, ["width"], []),
        ("randn(n, 2)", "randn(max(sizes), 2)", {"sizes": [3]}, [], ["sizes"]),
        ("%time", "%env T=$title\n%time", {"title": "b"}, [], ["title"]),
    ],
)
def test_which_parameters_a_replay_may_change(old, new, values, free, refused, book):
    made, cells = recording.read(Path("data/runs/mine/x.json")), nbformat.read(write(old, new), 4)
    assert list(staleness.unrecorded_parameters(made, cells, values, free)) == refused


@pytest.mark.parametrize(
    ("typed", "source", "shown"),
    [
        ("contenders['entry'] = lambda x: -x", "x", "stale: notebook changed"),
        ("contenders['entry'] = lambda x: -x", "auto", "Measured live"),
        ("width = 7", "x", "was made with width=4"),
        ("sizes = [3]  # some of the cases", "x", "It was recorded with sizes=[3, 5]."),
    ],
)
def test_an_edit_that_is_not_saved_yet_counts_in_jupyter(typed, source, shown, book):
    session = nbformat.read(book, 4)
    session.cells[1].source += f"\nsource = {source!r}"
    session.cells[-1:] = [nbformat.v4.new_code_cell(code) for code in (typed, CELLS[2])]
    with open("log", "w") as log:
        NotebookClient(session, allow_errors=True).execute(cwd=Path.cwd(), stdout=log)
    assert "stale" not in str(session.cells[:-1])
    assert shown in str(session.cells[-1].outputs)


def by_hand(book, *cells):
    """Run these in one kernel, after the parameters, and return what each shows."""
    session = nbformat.read(book, 4)
    session.cells[1].source += "\nsource = 'x'"
    session.cells[2:] = [nbformat.v4.new_code_cell(code) for code in cells]
    with open("log", "w") as log:
        NotebookClient(session, allow_errors=True).execute(cwd=Path.cwd(), stdout=log)
    return [str(cell.outputs) for cell in session.cells[2:]]


@pytest.mark.parametrize("line", ["model.append(", 'contenders["entry"] =', "torch.set_default_dtype("])
def test_a_line_that_is_commented_out_counts_before_it_is_saved(line, book):
    saved = [cell.source for cell in nbformat.read(book, 4).cells[2:]]
    edited = [source.replace(f"\n{line}", f"\n# {line}") for source in saved]
    assert "stale: notebook changed" in "".join(by_hand(book, *edited))
    if not line.startswith("torch"):  # a setting stays in force, so then nothing has changed
        shown = by_hand(book, *saved, *edited)
        assert "stale" not in "".join(shown[: len(saved)]) and "stale" in "".join(shown[len(saved) :])


def test_running_cells_again_or_looking_at_a_result_is_no_edit(book):
    saved = [cell.source for cell in nbformat.read(book, 4).cells[2:]]
    shown = "".join(by_hand(book, *saved, CELLS[2], "result.table", "result.summary()", CELLS[2], *saved))
    assert "Replayed" in shown and "stale" not in shown and "Error" not in shown


def test_an_earlier_lab_shows_nothing_once_a_new_one_has_failed(book):
    saved = [cell.source for cell in nbformat.read(book, 4).cells[2:]]
    shown = by_hand(book, *saved, "lab = sc.Lab('mine', 'live', needs='nvidia')", CELLS[2])
    assert torch.cuda.is_available() or "This lab is from an earlier run" in shown[-1]


def test_measurements_with_one_key_keep_their_own_results_and_all_labs_are_recorded():
    cells = [f"print(sc.Lab('a', source).probe('p', lambda: {n} + size))" for n in (10, 20)]
    race = (
        "print(sc.Lab('a', source).race('r', {'m': lambda x: x + %d}, lambda: torch.randn(9), budget=0.001))"
    )
    book = notebook(
        "a",
        "import torch, slowcase as sc",
        *cells,
        race % 1,
        race % 2,
        parameters="source = 'auto'\nsize = 1",
    )
    shown = []
    for arguments in (["record", book, "--label", "x"], ["run", book, "--source", "x"]):
        assert main(arguments) == 0
        shown.append([block.get_text() for block in page("a").select("pre")])
    assert shown[0] == shown[1]
    assert shown[0][:2] == ["11\n", "21\n"] and shown[0][2] != shown[0][3]


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("lab.probe('p', lambda: 'x' * 5000)", "larger than"),
        ("lab.race('r', {'m': torch.neg}, lambda: torch.randn(9), flops=-1, budget=0.001)", "flops"),
    ],
)
def test_record_never_writes_what_a_replay_would_refuse(cell, cause, monkeypatch, capsys):
    monkeypatch.setattr(recording, "MAX_BYTES", 4000)
    assert main(["record", notebook("a", "import torch, slowcase as sc; lab = sc.Lab('a')", cell)]) == 1
    assert cause in capsys.readouterr().err.partition("a replay would refuse it")[2]
    assert not Path("data").exists()


def test_one_damaged_recording_does_not_stop_the_others(book):
    Path("data/runs/mine/torn.json").write_text("{")
    assert main(["run", book]) == 0
    assert provenance().startswith("Replayed")


@pytest.mark.slow
def test_the_backup_of_a_recording_survives_an_interrupt_and_resume_and_later_recordings():
    cell = """
import os, time, slowcase as sc
sc.Lab("j", source).probe("now", time.time)
if source == "b" and os.path.exists("interrupt"):
    os.remove("interrupt"), os.kill(int(os.environ["COMMAND"]), 2), time.sleep(60)
"""
    book, path = notebook("j", cell, parameters="source = 'auto'"), Path("data/runs/j/a.json")
    assert [main(["record", book, "--label", label]) for label in "ab"] == [0, 0]
    first, command = path.read_text(), ["record", book, "--label", "a"]
    Path("interrupt").touch()
    assert (main(command), main([*command, "--resume"])) == (130, 0)
    assert Path("reports/j--a.previous.json").read_text() == first != path.read_text()
    second = path.read_text()
    assert main(command) == 0
    assert {kept.read_text() for kept in Path("reports").glob("j--a.previous*.json")} == {first, second}


def test_each_probe_adds_only_its_own_bytes_to_the_journal():
    cell = "for n in range(size): lab.probe('p', lambda n: n, n=n)\n"
    cell += "print(open('/proc/self/io').read().split()[3])  # bytes written"
    book, written = notebook("a", "import slowcase as sc; lab = sc.Lab('a')", cell), []
    for size in ("30", "300"):
        assert main(["run", book, "-p", "size", size]) == 0
        written.append(int(page("a").pre.get_text()))
    assert written[1] < 11 * written[0]


def test_a_notebook_that_the_first_release_recorded_still_replays(capsys):
    shutil.copytree(Path(__file__).with_name("data") / "first_release", ".", dirs_exist_ok=True)
    assert main(["run", "released.ipynb", "--source", "cpu"]) == 0
    assert "stale: the format of recordings" in page("released").get_text()
    times = "[7.964, 30.44, 16.483, 48.884] [8.036, 29.4225, 15.7955, 49.297]"
    assert (
        page("released").pre.get_text()
        == f"Times [1, 2] [4, 9] {times}\n{['No cause found. On a CPU, only precision is compared.']}\n"
    )
    assert main(["run", "released.ipynb", "--source", "cpu", "-p", "title", "T"]) == 0
    assert page("released").pre.get_text().startswith(f"T [1, 2] [4, 9] {times}")
    # The races take fewer cases, but the two squares are told apart only by their order.
    assert main(["run", "released.ipynb", "--source", "cpu", "-p", "sizes", "64"]) == 1
    assert "does not cover sizes=[64]" in capsys.readouterr().err
    assert main(["run", "released.ipynb", "--source", "cpu", "-p", "width", "9"]) == 1
    assert main(["run", "released.ipynb"]) == 0  # an edit cannot be ruled out, and a CPU can measure again
    assert "Measured live" in page("released").get_text()


def test_a_fingerprint_is_the_same_in_every_python():
    source = "class A:\n  async def f(self, *a, b: int = 1):\n"
    source += "    return f'{a!r:>{b}}é{b:.2f}', [x for x in a if x][::2]"
    assert fingerprints.of_statements(fingerprints.statements(source)) == "cf4c06b219664cf5c0b38e8b"


STALE_RECORDINGS = """
from slowcase.casebook import protocols, recording
import sys
from pathlib import Path
for path in sys.argv[1:]:
    print(protocols.changed_since(recording.read(Path(path))))
"""


@pytest.mark.parametrize(
    ("file", "old", "new", "race", "profile"),
    [
        ("racing/contender.py", "# No context", "# Reworded: no context", [], []),
        ("racing/contender.py", "return self.player", "return 2 * self.player", *[["the stopwatch"]] * 2),
        ("tracing/pace.py", "append(wall)", "append(2 * wall)", [], ["the profiler"]),
        ("racing/commands.py", "ending.wall_ns", "2 * ending.wall_ns", [], []),
    ],
)
def test_an_edit_of_one_way_of_measuring_makes_only_its_recordings_stale(file, old, new, race, profile):
    for name in ("race", "train-profile"):
        made = recording.read(Path(__file__).with_name("data") / f"format_2/{name}.json")
        made.protocols = protocols.used_by(made)
        recording.write(Path(f"{name}.json"), made)
    path = Path(shutil.copytree(catalog.HOME / "lib/slowcase", "slowcase")) / file
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    command = [sys.executable, "-c", STALE_RECORDINGS, "race.json", "train-profile.json"]
    assert subprocess.check_output(command, text=True).splitlines() == [str(race), str(profile)]


def test_a_module_that_is_first_imported_after_the_last_measurement_is_not_part_of_the_recording():
    for name in ("early", "late"):
        Path(f"{name}.py").write_text("size = 1")
    cells = (
        "import slowcase as sc, early; lab = sc.Lab('a')",
        "lab.probe('p', lambda: early.size)",
        "import late",
    )
    assert main(["record", notebook("a", *cells), "--label", "x"]) == 0
    assert list(recording.read(Path("data/runs/a/x.json")).sources) == ["early.py"]
