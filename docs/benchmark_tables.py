"""The tables of benchmarks/fixes.py and benchmarks/matmul_peers.py, for findings.py to write."""

from ast import literal_eval
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import geometric_mean
from typing import Any

from slowcase.casebook.catalog import HOME
from slowcase.files import read_json

Json = dict[str, Any]
CARDS: dict[str, Json] = {
    path.stem.upper(): read_json(path) | read_json(HOME / "data/matmul_peers" / path.name)
    for path in sorted(HOME.glob("data/fixes/*.json"), reverse=True)
}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |\n" for cells in (header, *rows)]
    return lines[0] + "|---" * len(header) + "|\n" + "".join(lines[1:])


def _by_card(title: str, figures: Callable[[Json], Mapping[str, str]]) -> str:
    columns = [figures(card) for card in CARDS.values()]
    return table([title, *CARDS], ([name, *(column[name] for column in columns)] for name in columns[0]))


def _spread(ratios: Iterable[float], unit: str = "x") -> str:
    found = list(ratios)
    return f"{geometric_mean(found):.2f}{unit} ({min(found):.2f} to {max(found):.2f})"


def _gain(row: Json, contender: str) -> float:
    return float(1 / row[contender]["time_ratio"][0])


def _models(card: Json) -> Json:
    return dict(card.get("compile", {}) | card["patch"])


def _on_the_ten(rows: Json, contender: str) -> str:
    """The steps that the host bounds are not compiled, and not among them."""
    return _spread(_gain(rows[name], contender) for name in _compiled()[1])


def _with_interval(row: Json, contender: str) -> str:
    ratio, low, high = row[contender]["time_ratio"]
    return f"{1 / ratio:.3f}x ({1 / high:.3f} to {1 / low:.3f})"


def _compiled() -> tuple[str, Json]:
    return next((label, card["compile"]) for label, card in CARDS.items() if "compile" in card)


def _patch() -> str:
    (label, compiled), by_card = _compiled(), list(map(_models, CARDS.values()))
    rows = []
    for name in compiled | by_card[0]:
        rival = ["", "", ""]
        if row := compiled.get(name):
            seconds = row["first_four_calls_s"]["torch.compile"]
            rival = [f"{_gain(row, 'torch.compile'):.2f}x", f"{seconds:.0f}", f"{_gain(row, 'both'):.2f}x"]
        rows.append([name, *(_with_interval(models[name], "patch") for models in by_card), *rival])
    means = [_on_the_ten(models, "patch") for models in by_card]
    means += [_on_the_ten(compiled, "torch.compile"), "", _on_the_ten(compiled, "both")]
    rows.insert(len(compiled), ["**mean and range of these ten**", *means])
    rivals = [f"`torch.compile`, {label}", "its seconds to compile", f"both, {label}"]
    return table(["step", *(f"`patch()`, {label}" for label in CARDS), *rivals], rows)


def _host(card: Json) -> dict[str, str]:
    calls = {name: row for name, row in (card["host"] | card["shapes"]).items() if "ours" in row}
    figures = {
        name: f"{row['ours']['time_ratio'][0]:.2f} ({row['ours']['us']:.1f} µs)"
        for name, row in calls.items()
    }
    before, after = (card["host"]["passed on by patch"][when] for when in ("before", "patched"))
    tolls = {name: after[name]["time_ratio"][0] / before[name]["time_ratio"][0] for name in ("add", "mm")}
    figures |= {f"a small `{name}` that `patch()` passes on": f"{toll:.3f}" for name, toll in tolls.items()}
    first_use = "{ours:.2f} s against {torch:.2f}".format(**card["shapes"]["new row counts"]["seconds"])
    return figures | {"100 new row counts, with nothing compiled": first_use}


def _sustained(card: Json, dtype: str) -> str:
    return _spread(row["ratio"] for row in card["sustained"][dtype]["by_shape"].values())


def _kernels(card: Json) -> dict[str, str]:
    shares = [call["share_of_copy"] for row in card["strided"].values() for call in row["calls"]]
    layers = {
        shape: ratio for row in card["linear"].values() for shape, ratio in row.get("layers", {}).items()
    }
    even = [ratio for shape, ratio in layers.items() if "50257" not in shape]
    (last_layer,) = (ratio for shape, ratio in layers.items() if "50257" in shape)
    squares, others, odd = (
        card["peers"][name]["by_shape"].values()
        for name in ("float16 squares", "float16 random shapes", "odd widths")
    )
    return {
        f"{len(shares)} strided calls: `transform`'s share of copy speed": _spread(
            (s["ours"] for s in shares), ""
        ),
        "torch's share": _spread((share["torch"] for share in shares), ""),
        f"`linear` over torch's, on {len(even)} layers": _spread(even),
        "on GPT-2's last layer, 50257 wide": f"{last_layer:.2f}x",
        "that product for 4096 tokens, and its two backward ones, over cuBLAS": ", ".join(
            f"{r:.2f}x" for r in odd
        ),
        f"`matmul` over the faster of cuBLAS and tuned cuBLAS, on {len(squares)} fp16 squares": _spread(
            squares
        ),
        f"on {len(others)} random shapes that its cost model was not fitted to": _spread(others),
    }


def _under_load(card: Json) -> dict[str, str]:
    squares = card["sustained"]["float16"]["by_shape"]
    large = [row["ratio"] for shape, row in squares.items() if min(literal_eval(shape)) >= 2048]
    return {
        f"{len(squares)} fp16 squares": _sustained(card, "float16"),
        "of those, from size 2048 up": _spread(large),
        "fp32 at 4096 and 8192": _sustained(card, "float32"),
    }


def for_results() -> list[str]:
    return [
        _patch(),
        _by_card("time over torch's", _host),
        _by_card("kernel time", _kernels),
        _by_card("speed over cuBLAS's", _under_load),
    ]


def for_readme() -> str:
    (label, card), (compiled_on, compiled) = next(iter(CARDS.items())), _compiled()
    rows = {
        "`patch()`, on ten unchanged models": _on_the_ten(_models(card), "patch"),
        f"`torch.compile`, on the same ({compiled_on})": _on_the_ten(compiled, "torch.compile"),
        "`matmul` under sustained load: the 31 fp16 squares": _sustained(card, "float16"),
        "fp32 at 4096 and 8192": _sustained(card, "float32"),
    }
    return table(
        [f"by the wall clock, on an {label}", "speed over eager torch's: mean and range"], rows.items()
    )
