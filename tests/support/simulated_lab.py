"""Run a notebook live on a hollow GPU: every contender and probe is called, and the numbers are our H100's.

That shows mistakes in Python, in compiling and in the pages' prose. It cannot show a wrong answer, a failed
launch, a want of memory or a speed.
"""

import math
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock

import hollow_gpu
import torch
from hollow_gpu import Card, launched

import slowcase
from slowcase import timeline
from slowcase.casebook import catalog, recording
from slowcase.gpu import machine, tracer
from slowcase.lab import lab, protocol
from slowcase.model.cases import resolve
from slowcase.model.measurements import Case, Entry
from slowcase.model.trace import Activity, Trace
from slowcase.racing.race import Race

H100 = Card("H100", "sm_90", 132, 2048, 227, 80, 50, 3352)
A100 = Card("A100", "sm_80", 108, 2048, 163, 40, 40, 1555)
RTX_4090 = Card("RTX 4090", "sm_89", 128, 1536, 99, 24, 72, 1008)
# Each card, and what is odd about its machine.
MACHINES = {
    "H100": (H100, ()),
    "T4": (Card("T4", "sm_75", 40, 1024, 64, 15, 4, 320), ()),
    "A100": (A100, ()),
    "RTX 4090": (RTX_4090, ()),
    "B200": (Card("B200", "sm_100", 148, 2048, 227, 179, 126, 7672), ("TF32 on",)),
    "MI300X": (Card("MI300X", "gfx942", 304, 2048, 64, 192, 4, 5300), ()),
    "no CUPTI": (H100, ("no CUPTI",)),
    "laptop": (Card("RTX 4050", "sm_89", 20, 1536, 99, 6, 24, 192), ("real nvcc",)),
    "small": (RTX_4090._replace(name="RTX 4060", gib=7), ()),
    "shared memory bus": (RTX_4090._replace(name="integrated GPU", gbs=0), ()),
}
REAL_PROBES = ("peer versions", "sass", "widths", "in flight", "atomics", "options", "tiles")
ON_AMD = {"torch.mm": "cuBLAS", "tuned": "matmul"}  # whose times a contender borrows


def _nearest(entries, key, wanted):
    wanted = recording.through_json(wanted)
    return max(entries, key=lambda entry: sum(getattr(entry, key).get(k) == v for k, v in wanted.items()))


class Simulation:
    def __init__(self, card, oddities):
        self.card, self.is_traced = card, "no CUPTI" not in oddities
        request = protocol.request()
        assert not request.records, "a simulation must never become a recording"
        name = request.notebook.rpartition("/")[2].removesuffix(".ipynb")
        self.h100 = recording.read(catalog.recordings(name, catalog.HOME)["h100"])
        self.slower_bus = H100.gbs / (card.gbs or H100.gbs)

    def trace(self, run):
        launched.clear()
        run()
        names = (launched or ["torch's kernel"]) if self.is_traced else []
        return Trace([Activity(n, 2000 * n, 2000 * n + 1000, name, 7) for n, name in enumerate(names)])

    def _latency(self, recorded):
        """At which Little's law fills this bus as it does the H100's."""
        return recorded * self.slower_bus * self.card.sms / H100.sms

    def _swept_ns(self, values):
        from slowcase_kernels.elementwise.case import ladder

        in_flight = ladder.with_in_flight(values["kib"] << 10).bytes_in_flight("mul", values["dtype"])
        latency = self._latency(next(p.value for p in self.h100.probes if p.name == "latency"))
        return values["size"] * (latency / in_flight / self.card.sms + 2 / (0.9 * self.card.gbs))

    def _entry(self, contender, arguments, recorded, scale, is_strict):
        launched.clear()
        try:
            contender(*arguments)
        except NotImplementedError as error:
            return Entry("skipped", str(error))
        if "TF32" in launched and is_strict:
            return Entry("wrong", "it used TF32")
        times = {
            kind: [math.ceil(scale * time) for time in getattr(recorded, kind)]
            for kind in ("time_ns", "end_to_end_ns")
        }
        entry = replace(recorded, **times)
        return entry if self.is_traced else replace(entry, timer="events", kernels={})

    def case(self, key, race, values):
        named = [each for each in self.h100.races if each.name == key["name"]]
        cases = _nearest(named, "arguments", {"tolerance": race.tolerance if key["name"] == "TF32" else 0})
        case = _nearest(cases.cases, "values", values)
        flops, moved = resolve(race.flops, values), resolve(race.bytes, values)
        scale = moved / case.bytes * self.slower_bus if moved else flops / case.flops if flops else 1
        arguments = resolve(race.inputs, values)
        arguments, entries = arguments if isinstance(arguments, tuple) else (arguments,), {}
        for name, contender in race.contenders.items():
            recorded = case.entries.get(name) or case.entries[ON_AMD[name]]
            if key["name"] == "bytes in flight":
                scale = self._swept_ns(values) / sorted(recorded.time_ns)[len(recorded.time_ns) // 2]
            entries[name] = self._entry(contender, arguments, recorded, scale, race.tolerance is None)
        return replace(case, values=values, entries=entries, flops=flops, bytes=moved, peak_gbs=self.card.gbs)

    def unrecorded_case(self, race, values):
        """A reader's own race, which has no times to borrow."""
        arguments = resolve(race.inputs, values)
        for contender in race.contenders.values():
            contender(*arguments if isinstance(arguments, tuple) else (arguments,))
        return Case(
            values, {name: Entry("skipped", "called in a simulation") for name in race.contenders}, ""
        )

    def value(self, section, key, measure):
        name = key["name"]
        named = [stored for stored in getattr(self.h100, section) if stored.name == name]
        recorded = _nearest(named, "arguments", key["arguments"]).value if named else None
        if name == "method":
            return recorded[: len(key["arguments"]["sizes"])]
        if section != "probes":  # the others need a real trace
            return recorded
        found = measure()
        if name in REAL_PROBES or found is None:
            return found
        if name == "cost":
            return recorded * self.slower_bus
        if name == "latency":
            return self._latency(recorded)
        if name == "rung" and not found["busy"].keys() & recorded["busy"].keys():
            return recorded | {"busy": found["busy"], "idle_before": found["idle_before"]}
        if name == "accuracy" and found["kernel"] in ("", "torch's kernel"):
            return recorded | {"kernel": found["kernel"]}
        return found if recorded is None else recorded


def install(name):
    card, oddities = MACHINES[name]
    hollow_gpu.install(card)
    from slowcase_kernels.common import calls, native, tensor_maps
    from slowcase_kernels.elementwise.case import peers
    from slowcase_kernels.gemm.case import peers as matmul_peers

    native._load = lambda build: build.set_exception(NotImplementedError("C++ cannot see a simulated GPU"))
    calls.CALM_SECONDS = 0  # simulated cases follow each other at once

    simulation, run_case, run = Simulation(card, oddities), lab._run_case, lab._run

    def on_case(key, race, values):
        race.run = lambda values: simulation.case(key, race, values)
        return run_case(key, race, values)

    lab._run_case = on_case
    lab._run = lambda section, key, measure: run(
        section, key, lambda: simulation.value(section, key, measure)
    )
    Race.settings = lambda race: {}
    Race.run = lambda race, values: simulation.unrecorded_case(race, values)
    slowcase.profile = lambda step: SimpleNamespace(verify=lambda more, only: "needs a real trace")
    tracer.record = simulation.trace
    timeline.wall_us = lambda call, repeats=1: (call(), 1.0)[1]
    machine._nvml_handle = lambda device: None
    tuned = SimpleNamespace(cublasSetStream_v2=lambda *_: 0, cublasGemmEx=lambda *_: 0)
    matmul_peers._cublas = lambda: (tuned, None)
    tensor_maps.encode = lambda *_: bytes(128)
    if "TF32 on" in oddities:
        torch.set_float32_matmul_precision("high")
    if "real nvcc" not in oddities:  # which takes minutes. test_transform.py runs it
        library = SimpleNamespace(run=lambda call: None, thrust_version=int, cub_version=int)
        peers._loaded, peers._nvcc = MagicMock(return_value=library), lambda: ("nvcc", "simulated")
