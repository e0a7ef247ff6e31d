import shutil

import pytest
import torch

import slowcase as sc
from slowcase import cli
from slowcase.errors import UsageError

SIZE = 1 << 26


def race(**options):
    contenders = {"one": torch.neg, "two": lambda x: -x.clone()}
    return sc.race(contenders, lambda: torch.randn(SIZE, device="cuda"), budget=0.05, **options)


def test_the_cause_and_the_machine_reach_the_comment():
    result = race()
    assert result.explain().causes[0].kind == "copy"
    assert result.explain("one", over="two").causes == []
    assert "DtoD" in result.markdown() and torch.cuda.get_device_name() in result.markdown()


@pytest.mark.skipif(not shutil.which("ncu"), reason="needs Nsight Compute")
def test_counters_give_the_real_traffic():
    try:
        table = race().explain(counters=True).table
    except UsageError as error:
        if "may not read" not in str(error):
            raise
        pytest.skip(str(error))
    assert float(table["one"]["DRAM traffic (MB)"]) == pytest.approx(8 * SIZE / 1e6, rel=0.15)
    assert table["one"]["stalls"].startswith("long_scoreboard")


@pytest.mark.skipif(not shutil.which("ncu"), reason="needs Nsight Compute")
def test_counters_become_a_cause_where_there_is_no_ptx():
    def inputs():
        x = torch.randn(4096, 4096, device="cuda")
        return x, x.T.contiguous()

    contenders = {"rows": lambda x, t: t.roll(1, 0), "columns": lambda x, t: torch.cat([x.T[-1:], x.T[:-1]])}
    found = sc.race(contenders, inputs, budget=0.05).explain(counters=True)
    print(found)
    assert float(found.table["columns"]["kernel 1: sectors a request"]) > 12
    assert float(found.table["rows"]["kernel 1: sectors a request"]) < 5
    assert "uncoalesced access" in [cause.kind for cause in found.causes]


def test_the_template_runs_live(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["new", "mine"]) == cli.main(["record", "mine.ipynb", "--label", "here"]) == 0
    assert "blocks of" in (tmp_path / "reports/mine.html").read_text()
