"""The one set of rules. Each names its evidence and the microseconds at stake, or says nothing.

Most look at one step or kernel alone, and with a rival they count what the rival does not have too.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from slowcase.explaining.finding import Finding
from slowcase.explaining.gap import Cause, Gap, Pair
from slowcase.explaining.rules import code, host, measured, operators, rivals, shapes
from slowcase.model.step import Step
from slowcase.model.trace import bare_name

# An operator is blamed once, by the first rule that takes it.
OF_A_STEP = (
    host.compiling,
    host.allocator_churn,
    host.host_code,
    host.pageable_copies,
    host.synchronization,
    host.launch_bound,
    operators.unfused_attention,
    operators.lost_alignment,
    operators.tensor_cores_unused,
    operators.layout_conversions,
    operators.memory_bound_chains,
    operators.strided_operands,
    operators.far_from_the_ceiling,
)
# The most telling evidence first: what was counted, what the code holds, and what is merely likely.
KernelRule = Callable[[Pair], Iterator[Finding]]
OF_A_KERNEL: tuple[tuple[KernelRule, ...], ...] = (
    (code.rearranged_operands, code.swap_loop, measured.findings, code.duplicates, shapes.idle_sms),
    (code.no_tensor_cores, code.fp64, code.spills, code.only_atomics, code.integer_division),
    (code.unpadded_rows, shapes.low_occupancy),
    (code.narrow_loads,),
)
GENERAL = ("memory-bound chains", "far from its ceiling")
LEAST_SHARE = 0.04  # of the step, for a finding
LEAST_WEIGHT = 0.25  # of the gap, for a cause
EXPLAINED = 0.5  # of a gap, after which weaker evidence is not asked
MOST_CAUSES = 3


def inside(pair: Pair) -> list[Finding]:
    """Of one kernel. Each kind of evidence gets the time that the more telling kinds leave."""
    found, left = dict[str, Finding](), pair.us
    for rules in OF_A_KERNEL if pair.us else ():
        new = [finding for rule in rules for finding in rule(pair) if finding.us >= LEAST_WEIGHT * pair.us]
        # These two bring narrow accesses of their own.
        if any(finding.kind in ("rearranged operands", "lost alignment") for finding in new):
            new = [finding for finding in new if finding.kind not in ("bank conflicts", "uncoalesced access")]
        for finding in sorted(new, key=lambda finding: -finding.us):
            text = f"The kernel {bare_name(pair.kernel['name'])} {finding.text}"
            found.setdefault(finding.kind, replace(finding, text=text, us=min(finding.us, left)))
        if (left := left - sum(finding.us for finding in new)) < (1 - EXPLAINED) * pair.us:
            break
    return sorted(found.values(), key=lambda finding: -finding.us)


def everything(step: Step) -> list[Finding]:
    pairs = (Pair(kernel, None, kernel["us"], step.limits, is_alone=True) for kernel in step.inspected)
    found = [finding for pair in pairs for finding in inside(pair)]
    for rule in OF_A_STEP:
        found += (new := list(rule(step)))
        taken = {id(operation) for finding in new for operation in finding.operations}
        step = replace(
            step, operations=[operation for operation in step.operations if id(operation) not in taken]
        )
    return sorted(found, key=lambda finding: -finding.us)


def _could_be_pauses(finding: Finding, step: Step) -> bool:
    """Say whether waiting for a core explains it. In a GPU's step, that looks only like host code."""
    return finding.us <= step.paused_us and (not step.on_gpu or finding.kind == "host code")


def findings(step: Step) -> list[Finding]:
    # A traced host's wall time is too long to hold the GPU's work against.
    whole = {True: step.wall_us, False: step.busy_us if step.host_is_traced else step.wall_us}
    return [
        found
        for found in everything(step)
        if found.us >= LEAST_SHARE * whole[found.kind in host.KINDS and not found.operations]
        and not _could_be_pauses(found, step)
    ]


def _as_cause(gap: Gap, finding: Finding, us: float) -> Cause:
    text = f"In {gap.slow.name}, {finding.text[0].lower()}{finding.text[1:]}"
    return Cause(finding.kind, text, us, finding.remedy, finding.where)


def beyond_the_rival(gap: Gap, general: bool = False) -> Iterator[Cause]:
    theirs = everything(gap.fast.step)
    for finding in everything(gap.slow.step):
        if (finding.kind in GENERAL) != general or (
            finding.kind == "far from its ceiling" and not gap.is_alone
        ):
            continue
        if finding.kind in host.KINDS and finding.kind != "pageable copies" and not gap.on_host:
            continue
        if finding.kind in ("launch-bound", "host code") and (
            gap.slow.host_us < 1.5 * gap.fast.host_us
            or (gap.mostly_in_kernels and (gap.is_alone or gap.slow.launches <= gap.fast.launches))
        ):
            continue  # a slow host lengthens no kernel
        us = finding.us - sum(one.us for one in theirs if one.kind == finding.kind)
        if not gap.is_alone and all(one.kind != finding.kind for one in theirs):
            # A model may expect less than the rival shows to be possible.
            us = max(us, sum(operation.us for operation in finding.operations) - gap.fast.us)
        yield _as_cause(gap, finding, us)


def _in_kernels(gap: Gap, kinds: Callable[[str], bool]) -> Iterator[Cause]:
    """A kind's time is that of all the kernels that have it, and its words are those of the worst."""
    found: dict[str, Cause] = {}
    for finding in (finding for pair in gap.pairs for finding in inside(pair) if kinds(finding.kind)):
        cause = found.get(finding.kind, _as_cause(gap, finding, 0))
        found[finding.kind] = replace(cause, us=cause.us + finding.us)
    yield from found.values()


Rule = Callable[[Gap], Iterable[Cause]]
UNEQUAL: Sequence[Rule] = (rivals.on_the_host, rivals.unequal_precision)
LIKELY = ("low occupancy", "narrow loads")
RULES: Sequence[Sequence[Rule]] = (
    (beyond_the_rival, rivals.hidden_copy),
    (partial(_in_kernels, kinds=lambda kind: kind not in LIKELY),),
    (rivals.more_passes, partial(beyond_the_rival, general=True)),
    (rivals.served_by_the_cache, partial(_in_kernels, kinds=lambda kind: kind in LIKELY)),
)


def _weighed(gap: Gap, rules: Sequence[Rule], explained: float = 0) -> list[Cause]:
    """The host's causes are held against the gap end to end, and the others against that in kernel time."""
    found = []
    for cause in (cause for rule in rules for cause in rule(gap)):
        whole = gap.whole_us if cause.kind in host.KINDS else gap.kernel_us
        if whole and cause.us >= LEAST_WEIGHT * whole:
            us = min(cause.us, whole - (0 if cause.kind in host.KINDS else explained))
            found.append(replace(cause, us=us, weight=us / whole))
    return found


def causes(gap: Gap) -> list[Cause]:
    """By microseconds. Among equals, in the order of the rules."""
    found, explained = _weighed(gap, UNEQUAL), 0.0
    for rules in RULES:
        found += (new := _weighed(gap, rules, explained))
        explained += sum(
            cause.us for cause in new if cause.kind not in host.KINDS or cause.kind == "pageable copies"
        )
        if explained > EXPLAINED * gap.kernel_us:
            break
    by_kind: dict[str, Cause] = {}
    for cause in sorted(found, key=lambda cause: -cause.us):
        by_kind.setdefault(cause.kind, cause)
    return list(by_kind.values())[:MOST_CAUSES]
