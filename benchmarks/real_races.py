"""Race real models, and hold each verdict against a plain clock: `python benchmarks/real_races.py OUT.json`.

Needs a GPU and transformers. Exits with 1 if a contender is refused, or the two disagree.
"""

import copy
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from datetime import date
from pathlib import Path
from typing import Any

import models
import torch
import transformers

import slowcase as sc
from slowcase.gpu.machine import this_machine

Function = Callable[..., Any]
Entrants = tuple[dict[str, Function], Function, dict[str, Any]]  # contenders, inputs and options
AGREEMENT = 1.1  # the factor within which a race and the plain clock must agree
PLAIN_SECONDS = 2
WARM_UP_CALLS = 5
PROMPT_LENGTH = 256


def plain_clock(contenders: dict[str, Function], made: Any, setup: Function | None) -> dict[str, float]:
    """Return each contender's median microseconds, from a few seconds of interleaved calls."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    end = time.perf_counter() + PLAIN_SECONDS
    while time.perf_counter() < end:
        for name, contender in contenders.items():
            if setup:
                setup()
            torch.cuda.synchronize()
            start = time.perf_counter()
            contender(made)
            torch.cuda.synchronize()
            times[name].append(1e6 * (time.perf_counter() - start))
    return {name: statistics.median(samples[WARM_UP_CALLS:]) for name, samples in times.items()}


def graphed(step: Function, example: torch.Tensor) -> Function:
    """Capture the step in a CUDA graph, and return a function that replays it on new token ids."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = step(example)

    def replay(ids: torch.Tensor) -> Any:
        example.copy_(ids)
        graph.replay()
        return output

    return replay


def training() -> Entrants:
    """Return a race of training steps: forward, backward and AdamW, all on one model."""
    model = models.llama(1024).train()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, capturable=True)

    def step_of(forward: Function) -> Function:
        def step(ids: torch.Tensor) -> Any:
            optimizer.zero_grad()
            loss = forward(ids, labels=ids, use_cache=False).loss
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    eager = step_of(model)
    example = models.tokens(2, 512)
    eager(example)
    steps = {"eager": eager, "compiled": step_of(torch.compile(model)), "graphed": graphed(eager, example)}
    return steps, lambda: models.tokens(2, 512), {}


def one_wait() -> Entrants:
    """Return a race of two forward passes that make the same launches, but for one wait."""
    model = models.llama(1024).eval().requires_grad_(False)
    return (
        {
            "no cache": lambda ids: model(ids, use_cache=False).logits,
            "cache": lambda ids: model(ids, use_cache=True).logits,
        },
        lambda: models.tokens(1, 512),
        {},
    )


def decoding() -> Entrants:
    """Return a race to decode one token after a prompt. Its `setup` rewinds the KV cache."""
    first = models.llama(1024).eval().requires_grad_(False)
    second = copy.deepcopy(first)
    second.set_attn_implementation("eager")
    cache = transformers.DynamicCache(config=first.config)
    first(models.tokens(1, PROMPT_LENGTH), past_key_values=cache)

    def rewind() -> None:
        if extra := cache.get_seq_length() - PROMPT_LENGTH:
            cache.crop(-extra)

    return (
        {
            "fused attention": lambda ids: first(ids, past_key_values=cache),
            "plain attention": lambda ids: second(ids, past_key_values=cache),
        },
        lambda: models.tokens(1, 1),
        {"setup": rewind},
    )


def relus() -> Entrants:
    """Return a race of two chains of ReLUs, of which the longer overflows the launch queue."""
    chains: dict[str, Function] = {
        f"{n} ReLUs": torch.nn.Sequential(*[torch.nn.ReLU()] * n) for n in (1500, 500)
    }
    return chains, lambda: torch.randn(1000, device="cuda"), {}


def compare(make: Callable[[], Entrants]) -> list[dict[str, Any]]:
    """Run a race between two runs of the plain clock, and return a row for each speedup."""
    contenders, inputs, options = make()
    for contender in contenders.values():
        contender(inputs())  # compiles
    before = plain_clock(contenders, inputs(), options.get("setup"))
    result = sc.race(contenders, inputs, budget=4, **options)
    after = plain_clock(contenders, inputs(), options.get("setup"))
    print(result, before, after, sep="\n", flush=True)
    rows = []
    first, *others = contenders
    for name in others:
        speedup = result.speedup(name, over=first)
        by_clock = [plain[first] / plain[name] for plain in (before, after)]  # the host's speed drifts
        whole = result.speedup(name, over=first, by="end_to_end")
        agrees = min(by_clock) / AGREEMENT < whole.ratio < max(by_clock) * AGREEMENT
        names = {"race": make.__name__, "contender": name, "over": first}
        rows.append(names | {"speedup": str(speedup), "plain clock": by_clock, "agrees": agrees})
    return rows


def residue() -> dict[str, float]:
    """Time 200 ReLUs end to end, before, in and after two races, to see if tracing leaves a cost behind.

    The times are in microseconds. The process must not yet have traced anything.
    """
    chain: dict[str, Function] = {"chain": torch.nn.Sequential(*[torch.nn.ReLU()] * 200)}
    times = {"plain clock before": plain_clock(chain, torch.randn(1000, device="cuda"), None)["chain"]}
    for name in ("first race", "second race"):
        times[name] = float(
            sc.race(chain, lambda: torch.randn(1000, device="cuda"), budget=2).table.end_to_end_us[0]
        )
    return times | {"plain clock after": plain_clock(chain, torch.randn(1000, device="cuda"), None)["chain"]}


def main(path: Path) -> int:
    """Run every race, write the results to `path`, and return the exit status."""
    times = residue()
    rows = [row for make in (relus, one_wait, decoding, training) for row in compare(make)]
    result = {
        "machine": asdict(this_machine()),
        "date": str(date.today()),
        "residue_us": times,
        "races": rows,
    }
    path.write_text(json.dumps(result, indent=1) + "\n")
    print(times, *rows, sep="\n")
    drifts = [abs(us / times["plain clock before"] - 1) for us in times.values()]
    has_failed = max(drifts) > AGREEMENT - 1 or not all(row["agrees"] for row in rows)
    return 1 if has_failed else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
