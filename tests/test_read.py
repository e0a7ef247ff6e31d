import csv
import io
import json
import random
import re
from pathlib import Path

import pandas as pd
import pytest
from result_files import COMPARE, FILES, FLOOR, NCU

import slowcase as sc
from slowcase import cli
from slowcase.casebook import catalog
from slowcase.errors import UsageError
from slowcase.reading import formats

SAMPLES = Path(__file__).parents[2] / "shared/samples"
CSVS = [name for name in FILES if name.endswith(".csv")]


def in_a_german_spreadsheet(text):
    def cell(value):
        return value.translate(str.maketrans(".,", ",.")) if re.fullmatch(r"[\d.,e+-]+", value) else value

    out = io.StringIO()
    csv.writer(out, delimiter=";").writerows([*map(cell, row), ""] for row in csv.reader(text.splitlines()))
    return out.getvalue()


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_its_time_and_a_plot(name, read):
    text, time_us = FILES[name]
    result = read(text)
    assert result.table.time_us[0] == pytest.approx(time_us)
    assert result.plot().axes[0].has_data()


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them_read_the_same(name, read):
    text, _ = FILES[name]
    pasted = f"My results, from Tuesday:\n\n```\n[INFO] starting, 2 of 3\n{text}\n```\nAny idea why?\n"
    variants = [
        (text, "utf-8-sig"),
        (text, "utf-16"),
        (text.replace("\n", "\r\n"), "utf-16-le"),
        (pasted, "utf-8"),
    ]
    variants += [(text.replace("\n", "\n\n"), "utf-8"), (text.replace("\n", "\r"), "utf-8")]
    if name in CSVS:
        variants.append((in_a_german_spreadsheet(text), "cp1252"))
    for variant in variants:
        pd.testing.assert_frame_equal(read(*variant).table, read(text).table)


def test_nvbenchs_three_formats_agree_on_the_case_and_the_gpus_noise(read):
    rows = [read(FILES[f"nvbench.{kind}"][0]).table.iloc[0] for kind in ("json", "csv", "md")]
    for row in rows:
        assert (row.device, row.Elements, row.contender, row.rounds) == (0, 1024, "fill", 400)
        assert row.high_us == pytest.approx(12.5 * (1 + 1.96 * 0.02 / 20), rel=1e-5)


def test_what_else_the_formats_say(read):
    google = read(FILES["google.json"][0])
    assert google.table[["arguments", "status", "reason"]].values.tolist() == [
        [64, "ok", ""],
        [128, "failed", "out of memory"],
    ]
    assert "gpu_time" in google.notes[0]
    assert [read(FILES[f"babelstream.{kind}"][0]).table.gbs[0] for kind in ("txt", "csv")] == pytest.approx(
        [536.870912] * 2
    )
    assert read(FILES["rocprof.csv"][0]).table.contender[0] == "fill<a, b>"
    triton = read(FILES["triton.csv"][0])
    assert triton.table.status.tolist() == ["ok", "ok", "ok", "skipped"]
    assert str(triton.speedup("cuBLAS", over="mine")) == "1.99x (no interval)"


def test_rates_turn_into_times_and_show_a_floor(read):
    result = read(FLOOR, unit="TFLOPS")
    mine = result.table[result.table.contender == "my kernel"]
    assert mine.time_us.round().tolist() == [155, 158, 154, 160, 654]
    note = result.notes[0]
    assert "my kernel has a floor of about 156 us from M=256" in note and "to M=2048" in note
    assert read("size,copy\n1000,2.5\n", unit="GB/s", bytes="2 * size^2").table.time_us[0] == pytest.approx(
        800
    )


def test_tables_one_after_another_stay_apart_and_a_log_line_is_no_header(read):
    lines = FLOOR.splitlines()
    noisy = "\n".join([*lines[:4], "tuning took rather long today", *lines[4:]])
    assert len(read(noisy, unit="TFLOPS").table) == 10
    table = read(FLOOR + FLOOR.replace("performance", "fp8").replace("cuBLAS", "other"), unit="TFLOPS").table
    assert table.groupby("table").contender.first().to_dict() == {
        "matmul-performance": "cuBLAS",
        "matmul-fp8": "other",
    }


def test_remarks_moved_columns_and_wide_digits(read):
    table = read("mine （ms）,N,remark\n１.５,64,looks odd\n2.5,128,\n").table  # noqa: RUF001
    assert table[["N", "contender", "time_us"]].values.tolist() == [[64, "mine", 1500], [128, "mine", 2500]]


def test_a_unit_is_never_guessed(read):
    result = read(FLOOR)
    assert result.table.time_us.isna().all() and result.table.value[1] == 0.217
    assert "--unit" in result.notes[0]
    assert "--flops" in read("n,mine\n64,2.5\n", unit="tflops").notes[0]


@pytest.mark.parametrize(
    ("text", "hints", "cause"),
    [
        ("", {}, "empty"),
        ("Dear maintainers,\nit is slow.", {}, "not from nvbench"),
        ('{"benchmarks": [', {}, "cut short"),
        ('{"benchmarks": []}', {}, "no results"),
        ('{"benchmarks": 7}', {}, "not laid out"),
        ('{"format": 4}', {}, "upgrade"),
        ('{"benchmarks": ' + "[" * 101 + "]" * 101 + "}", {}, "nested"),
        ('{"benchmarks": ' + "[" * 10**6, {}, "nested"),
        ("x" * 200_000, {}, "line of over"),
        ("n;mine (ms)\n64;1,250\n", {}, "decimal or a thousands mark"),
        ("n;mine (ms)\n64;1,25\n128;2.5\n", {}, "mixes"),
        ("n,mine (ms)\n64,-1.5\n", {}, "cannot be a time"),
        ("n,mine (ms)\n64,1.5\n128,2.5,7\n", {}, "does not have the header's"),
        ("n,mine (ms)\n64,1.5\n128,fast\n256,2.5\n", {}, "'fast'"),
        ("M,N,K,mine (ms)\n#DIV/0!,2,2,1.5\n4,4,4,2.5\n", {}, "#DIV/0!"),
        ("a,b,c\n1,2,3\n", {}, "which columns are sizes"),
        ("n,mine (ms)\n64,1.5\n", {"unit": "us"}, "its own unit"),
        ('"ID","Kernel Name","Metric Name"\n"0","k","Cycles"\n', {}, "no durations"),
        ("SQLite format 3\0", {}, "nsys stats"),
        ("PK\3\4", {}, "save its table as CSV"),
        ('{"traceEvents": []}', {}, "slowcase profile"),
        ("Benchmark  Time  CPU  Iterations\nBM_fill  5 ns  5 ns  100\n", {}, "benchmark_format=json"),
        (COMPARE.partition("Times")[0] + COMPARE, {}, "pass --unit"),
        (NCU.replace("Duration", "Throughput"), {}, "no durations"),
        (FILES["rocprof_trace.csv"][0].replace("1700000000000000001", "1.7E+18"), {}, "spreadsheet"),
        (FILES["rocprof_trace.csv"][0].replace("1700000000000000001", "0"), {}, "timestamps are not valid"),
        (FILES["google.json"][0], {"counter": "gpu_time"}, "no unit of time"),
        (FILES["google.json"][0], {"counter": "gpu_tim"}, "Did you mean 'gpu_time'"),
        (FLOOR, {"unit": "TFLOP"}, "no unit 'tflop'"),
        (FLOOR, {"flops": "2*m"}, "no column 'm'"),
        (FLOOR, {"flops": "__import__('os').getpid()"}, "a formula holds"),
        (FLOOR, {"flops": "9**9**9**9"}, "no positive number"),
        (FLOOR, {"flops": "2 M"}, "does not parse"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_input_names_its_cause(text, hints, cause, read):
    with pytest.raises(UsageError, match=cause):
        read(text, **hints)


def test_a_file_past_the_limit_is_refused_unread(read, monkeypatch):
    monkeypatch.setattr(formats, "MAX_BYTES", 1 << 20)
    with pytest.raises(UsageError, match="larger than 1 MiB"):
        sc.read("/dev/zero")


def test_damaged_files_read_or_are_refused_but_never_crash(read):
    draw, refused = random.Random(0), 0
    for text, _ in 25 * list(FILES.values()):
        cut = draw.randrange(len(text))
        try:
            repr(
                read(
                    text[:cut]
                    + draw.choice(["", "-", ",", '"', "\n", "0", "e9"])
                    + text[cut + draw.randrange(9) :]
                )
            )
        except UsageError:
            refused += 1
    assert 2 * len(FILES) < refused < 20 * len(FILES)


def test_the_command_reads_standard_input_and_keeps_text_inert(monkeypatch, capsys):
    table = "n,=cmd|calc (ms),\x07@all <b>*x*</b> (ms)\n64,1.5,2.5\n"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(table.encode())))
    assert cli.main(["read", "-", "--csv"]) == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [(row["contender"], float(row["time_us"])) for row in rows] == [
        ("'=cmd|calc", 1500),
        ("' @all <b>*x*</b>", 2500),
    ]
    assert cli.main(["read", "no such file"]) == 2


def test_text_stays_text_in_markdown_and_html(read):
    result = read("n,a|b (ms),@all <b>*x*</b> (ms)\n64,1.5,2.5\n")
    assert "a\\|b" in result.markdown() and "@\u2060all \\<b\\>\\*x\\*" in result.markdown()
    assert "<b>" not in result._repr_html_()


@pytest.mark.parametrize(
    "path", sorted(catalog.HOME.glob("data/runs/*/*.json")), ids=lambda path: path.parent.name
)
def test_a_recording_reads_whole(path):
    entries = [
        e
        for race in json.loads(path.read_text())["races"]
        for case in race["cases"]
        for e in case["entries"].values()
    ]
    table = sc.read(path).table
    assert len(table) == len(entries)
    assert table.rounds.sum() == sum(len(entry["time_ns"]) for entry in entries)


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs other people's sample files")
@pytest.mark.parametrize(
    ("name", "rows", "skipped", "first_us"),
    [
        ("nvbench_ref.json", 126, 38, 1003.4715849794225),
        ("nvbench_skip.csv", 70, 30, 4.411147755695762),
        ("nvbench_throughput.md", 2, 0, 264.787),
        ("ncu_cublaslt.log", 1, 0, 406.24),
        ("rocprof_v1_results.stats.csv", 8, 0, 7603.945 / 11),
        ("babelstream_a100_cuda.txt", 20, 0, 390),
        ("nsys_kern_sum.csv", 15, 0, 3105.8058),
        ("cutlass_profiler.csv", 1, 0, 235.348),
        ("hipblaslt_bench.txt", 1, 0, 2361.71),
        ("rocprofv3_kernel_trace.csv", 1, 0, 66.76),
        ("ncu_text.log", 14, 0, 14.46),
        ("torch_profiler_table.txt", 1, 0, 26.941),
        ("torch_benchmark_compare.txt", 24, 0, 34.5),
    ],
)
def test_real_files(name, rows, skipped, first_us):
    table = sc.read(SAMPLES / name, unit="us").table
    assert (len(table), (table.status == "skipped").sum()) == (rows, skipped)
    assert table.time_us[0] == pytest.approx(first_us, rel=2e-6)


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs other people's sample files")
def test_the_real_nvbench_pair_is_no_regression(capsys):
    assert cli.main(["compare", str(SAMPLES / "nvbench_ref.json"), str(SAMPLES / "nvbench_cmp.json")]) == 0
    assert "88 same" in capsys.readouterr().out
