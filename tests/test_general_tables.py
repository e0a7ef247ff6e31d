"""Tables whose columns we do not know beforehand."""

import re
import shlex

import pytest

from slowcase.errors import UsageError


def roles(result):
    return ",".join(result.cases[0].values), ",".join(dict.fromkeys(result.table.contender))


@pytest.mark.parametrize(
    ("text", "axes", "contenders", "first_us"),
    [
        ("N,mine (ms),torch (ms),speedup\n64,1.5,3.0,2.0", "N", "mine,torch", 1500),
        ("N,speedup,mine (ms)\n64,2,1.5\n64,3,1.5", "N", "mine", 1500),
        ("N,old (us),new (us),old/best,gain (%)\n64,3,2,1.5,33", "N", "old,new", 3),
        ("N,mine [ms],torch [us]\n64,1.5,300.5", "N", "mine,torch", 1500),
        ("N,mine (ms),mine (TFLOPS)\n64,1.5,300.5", "N", "mine", 1500),
        ("N,mine (ms),mine (us)\n64,1.5,1500", "N", "mine", 1500),
        ("M,N,K,TFLOPS,time_ms\n1,2,3,9.5,1.5", "M,N,K", "time_ms", 1500),
        ("B,M,N,K,mine (TFLOPS)\n8,1000,1000,1000,160", "B,M,N,K", "mine", 100),
        ("dtype,layout,causal,N,mine (ms)\nfp16,row,True,64,1.5", "dtype,layout,causal,N", "mine", 1500),
        ("N,mean (ms),median (ms),std (ms),max (ms)\n64,2.5,1.5,0.1,9.5", "N", "time", 1500),
        ("N,a mean (ms),a std (ms),b p50 (ms),b p99 (ms)\n64,1.5,0.1,2.5,9", "N", "a mean,b", 1500),
        ("N,a (ms),std,b (ms),std\n64,1.5,0.1,2.5,0.2", "N", "a,b", 1500),
        ("N,fwd (ms),bwd (ms),total (ms)\n64,1.5,2.5,4", "N", "fwd,bwd,total", 1500),
        (
            "N,max-autotune (ms),relative attention (ms)\n64,1.5,2.5",
            "N",
            "max-autotune,relative attention",
            1500,
        ),
        ("size (MB),copy (ms/iter),memory (GB),tokens/s,calls\n0.5,1.5,2.5,9,7", "size (MB)", "copy", 1500),
        ("mlp ratio,N,mine (ms)\n2,64,1.5\n4,64,2.5", "mlp ratio,N", "mine", 1500),
        ("N,mine (ms),mode\n64,1.5,fwd\n64,2.5,bwd", "N,mode", "mine", 1500),
        ("| | mine | torch |\n|-|-|-|\n| `add` | 1.5 ± 0.1 ms | 2 s (0.1x) |", "row", "mine,torch", 1500),
        ("| shape | mine (ms) |\n|--|--|\n| 64,64 | 1.5 |", "shape", "mine", 1500),
        ("┌───┬──────┐\n│ N │ mine │\n├───┼──────┤\n│ 8 │ 1 ms │\n└───┴──────┘", "N", "mine", 1000),
        ("   M    N  mine (ms)  speedup\n   1   64        1.5  1.1x  (vs torch)", "M,N", "mine", 1500),
        ("kernel      mine (ms)\nlayer norm  1.5\nsoft max    2.5", "kernel", "mine", 1500),
        ("| N | a | b | c |\n|-|-|-|-|\n| 8 | 1,500 us | OOM | 0.5x |", "N", "a,b", 1500),
        ("op,unit,value\nadd,ms,1.5\nmul,MB,2.5", "op,unit", "value", 1500),
    ],
)
def test_roles_where_there_are_units(text, axes, contenders, first_us, read):
    result = read(text)
    assert roles(result) == (axes, contenders)
    assert result.table.time_us[0] == pytest.approx(first_us)
    assert any(note.startswith("Axes: ") for note in result.notes)


@pytest.mark.parametrize(
    ("text", "axes", "contenders"),
    [
        ("N,p,Triton,Torch\n64,0.1,1.5,2.5\n64,0.5,1.6,2.6", "N,p", "Triton,Torch"),
        ("size,Triton,Torch\n64,12,12.5\n128,8.000000,23.1", "size", "Triton,Torch"),
        ("size,alpha_x,bravo\n64,12,13\n128,24,23", "size", "alpha_x,bravo"),
        ("N,fanout,one,two\n64,2,1.5,2.5\n64,4,1.6,2.6", "N,fanout", "one,two"),
        ("M,N,K,one,two\n8,8,8,12,13.5", "M,N,K", "one,two"),
        ("N,Triton,Triton-min,Triton-max,ratio\n64,1.5,1.4,1.6,2.5", "N", "Triton"),
        ("N,latency,throughput\n64,1.5,900.5", "N", "latency"),
        (",N,one\n3,64,1.5\n7,128,2.5", "N", "one"),
        (",one\n64,1.5\n128,2.5", "row", "one"),
    ],
)
def test_roles_where_there_are_none(text, axes, contenders, read):
    assert roles(read(text, unit="ms")) == (axes, contenders)


@pytest.mark.parametrize(
    "text",
    [
        "size,one,two\n64,12,12.5\n128,24,23.1",
        "N,one,two,three\n64,0.1,1.5,2.5\n64,0.5,1.6,2.6",
        "N,two (ms),one\n64,1.5,2.5",
        '"N, all told",one,two (ms)\n64,1.5,2.5',
    ],
)
def test_a_doubtful_column_shows_the_choice_and_each_option_settles_it(text, read):
    with pytest.raises(UsageError, match="if 'one' is an axis") as error:
        read(text, unit="ms")
    as_axis, as_result = (
        shlex.split(option)[0] for option in re.findall(r"--axes (.*?) if ", str(error.value))
    )
    assert "one" in read(text, unit="ms", axes=as_axis).table
    assert "one" in set(read(text, unit="ms", axes=as_result).table.contender)
    assert roles(read(text, unit="ms", contenders=["one"]))[1] == "one"


def test_named_contenders_are_taken_as_they_are(read):
    text = "N,min (ms),mean (ms),mean (TFLOPS)\n64,1.5,2.5,9\n"
    assert roles(read(text, contenders="min,mean")) == ("N", "min,mean (ms),mean (TFLOPS)")
    with pytest.raises(UsageError, match="no column 'n'"):
        read(text, axes="n")


def test_no_row_vanishes_without_a_word(read):
    result = read("shape,a (ms),b (ms)\nbig,OOM,-\n2x2,1.5,0\nhalf way there\n4x4,error,\nTotal,1.5,0\n")
    assert result.table.status.tolist() == ["skipped", "skipped", "ok", "skipped", "failed", "skipped"]
    assert result.table.reason[0] == "the table says OOM"
    assert "sum up others: Total" in result.notes[0] and "line 4: half way there" in result.notes[-1]
    assert read("op,a (ms)\nsum,1.5\nmean,2.5\n").table.op.tolist() == ["sum", "mean"]


def test_rows_are_pooled_only_with_a_word_and_tables_never(read):
    result = read("N,a (GB/s)\n64,1\n64,2\nN,a (GB/s)\n64,9\n")
    assert result.table.gbs.tolist() == [2] and "as repeats" in result.notes[-1]
    table = "| N | a (ms) |\n|---|---|\n| 64 | 1.5 |\n\n"
    result = read(f"| GPU | count |\n|---|---|\n| A | 2 |\n\n## old\n{table}## new\n{table}## new\n{table}")
    assert result.table.table.tolist() == ["old", "new", "new #2"]
    assert "table at line 1 is left out" in result.notes[0]


def test_a_blank_in_a_grouped_table_repeats_the_cell_above(read):
    table = read("model,dtype,mask,a (ms)\nx,f16,on,1\n,f32,,2\n,f16,off,3\n,f32,,4\n").table
    assert table[["model", "mask"]].values.tolist() == [["x", "on"], ["x", "on"], ["x", "off"], ["x", "off"]]


def test_a_windows_spreadsheets_microseconds(read):
    assert read("N;mine (µs)\n64;12,5\n", "cp1252").table.time_us[0] == 12.5


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("model,accuracy,loss\nx,0.91,1.25\n", "no time or rate"),
        ("N,mine\n64,1.5 ms\n128,2.5\n", "lacks the unit"),
        ("N,mine (ms)\n64,1.5\n128,2.5x\n", "does not have the unit"),
        ("N,mine (GB/s)\n64,-1.5\n", "cannot be a rate"),
        ("     N  mine  \\\n0   64   1.5\n\n   torch\n0    2.5\n", "to_string"),
        ("|    |    | MIG M. |\n|====|====|====|\n| T4 | on | 0 |\n", "format is unknown"),
    ],
)
def test_bad_tables_name_their_cause(text, cause, read):
    with pytest.raises(UsageError, match=cause):
        read(text)


@pytest.mark.parametrize(
    ("unit", "gbs"), [("MB/s", 0.5), ("GB/s", 500), ("GiB/s", 536.870912), ("TB/s", 5e5)]
)
def test_a_bandwidth_needs_no_brackets(unit, gbs, read):
    assert read(f"N,write {unit}\n64,500\n").table.gbs[0] == pytest.approx(gbs)


@pytest.mark.parametrize(("mark", "time_us"), [(".", 1250), (",", 1.25)])
def test_the_user_can_name_the_decimal_mark(mark, time_us, read):
    table = "| N | mine (us) |\n|-|-|\n| 64 | 1,250 |"
    with pytest.raises(UsageError, match="--decimal"):
        read(table)
    assert read(table, decimal=mark).table.time_us[0] == time_us


def test_a_table_pasted_as_a_comment(read):
    assert read("# title:\n#     N  mine (ms)\n# 0  64        1.5\n").table.time_us[0] == 1500


def test_a_total_over_launches_is_no_calls_time(read):
    with pytest.raises(UsageError, match=r"total_ms \(a total\)"):
        read("kernel,total_ms,launches\nqr,14.25,128\n")


@pytest.mark.parametrize(
    ("limit", "cause"),
    [
        ("pasted.MAX_LINES", "more than 10 lines or"),
        ("pasted.MAX_CHARACTERS", "or 10 characters"),
        ("tables.MAX_LINES", "more than 10 lines\\."),
    ],
)
def test_a_long_file_is_refused_before_its_rows_are_read(limit, cause, read, monkeypatch):
    monkeypatch.setattr(f"slowcase.reading.{limit}", 10)
    with pytest.raises(UsageError, match=cause):
        read("N  mine  \\\n0  1  2\n" + "64  1.5\n" * 10)


def test_too_many_results_are_refused(read, monkeypatch):
    monkeypatch.setattr("slowcase.reading.general.MAX_RESULTS", 10)
    with pytest.raises(UsageError, match="more than 200,000 results"):
        read("N,mine (ms)\n" + "64,1.5\n" * 11)
