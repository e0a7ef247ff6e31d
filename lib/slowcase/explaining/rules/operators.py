"""Rules about what the operators do, and how near their ceilings they come."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from slowcase.errors import counted
from slowcase.explaining.finding import Finding, duration
from slowcase.model.step import TRANSFER, Operation, Step
from slowcase.tracing import patterns, work
from slowcase.tracing.summary import NAMED_MATRIX, NAMED_PLAIN

CONVERTS = re.compile(r"nchwToNhwc|nhwcToNchw|batched_transpose|transpose_[NC]")
REACHABLE = 0.75  # of a ceiling, by a good kernel
FAR = 0.4
ARITHMETIC = (work.PRODUCT, work.CONVOLUTION)


def place(operation: Operation) -> str:
    parts = [
        operation.where,
        operation.module and f"in {operation.module}",
        "backward" if operation.backward else "",
    ]
    return ", ".join(filter(None, parts))


def _named(operation: Operation) -> str:
    shapes = work.shapes(operation.arguments)
    return f"{operation.name} on {shapes}" if shapes else operation.name


def _time(operations: Sequence[Operation]) -> float:
    return sum(operation.us for operation in operations)


def _calls(operations: Sequence[Operation], noun: str) -> str:
    return counted(sum(operation.calls for operation in operations), noun)


def _gain(step: Step, operations: Sequence[Operation], precision: str | None = None) -> float:
    return sum(max(0, o.us - (step.floor_us(o, precision) or o.us) / REACHABLE) for o in operations)


def _share(step: Step, operations: Sequence[Operation]) -> float:
    """Of the ceiling."""
    return sum(step.floor_us(operation) or operation.us for operation in operations) / (
        _time(operations) or 1
    )


def unfused_attention(step: Step) -> Iterator[Finding]:
    if found := tuple(operation for operation in step.operations if operation.pattern == patterns.ATTENTION):
        products = [operation for operation in found if operation.flops]
        rates = step.ceilings.tflops if step.ceilings else {}
        fused = sum(
            o.flops / rates[o.precision] / FAR / 1e6 if o.precision in rates else o.us for o in products
        )
        text = (
            f"Attention runs unfused, in {_calls(found, 'operator')} that take {duration(_time(found))} "
            "and write its scores to memory."
        )
        remedy = (
            "Call scaled_dot_product_attention, with a type, mask and head size that a fused back end takes."
        )
        gain = _time(found) - min(fused, _time(products))
        yield Finding("unfused attention", text, gain, place(found[0]), remedy, found)


def _converting_us(operation: Operation) -> float:
    if operation.name == "aten::copy_" and operation.family == work.MOVEMENT:
        target, source = (work.tensors(operation.arguments) * 2)[:2]
        order = [axis for axis in target.order if axis in source.order]  # a broadcast reorders nothing
        return operation.us if target.dims == source.dims and order != source.order else 0
    return sum(us for name, us in operation.kernels.items() if CONVERTS.search(name))


def layout_conversions(step: Step) -> Iterator[Finding]:
    if found := tuple(sorted(filter(_converting_us, step.operations), key=_converting_us, reverse=True)):
        time = sum(map(_converting_us, found))
        text = f"Conversions of layout take {duration(time)} in {_calls(found, 'operator')}, "
        text += f"most in {_named(found[0])}."
        remedy = "Keep the data in the order that its next operator wants, so that no copy is needed."
        if "conv" in found[0].name:
            remedy = "Keep the model and its inputs in torch.channels_last."
        yield Finding("layout conversions", text, time, place(found[0]), remedy, found)


def _odd_size(operation: Operation) -> int | None:
    """One that makes rows of an operand or of the result start off a 16-byte boundary."""
    if operation.family not in ARITHMETIC or operation.precision in ("float32", "float64"):
        return None
    tensors = work.tensors(operation.arguments)
    if operation.family == work.CONVOLUTION:
        weight = tensors[2 if "backward" in operation.name else 1]
        sizes = [size for size in weight.dims[:2] if size > 4]  # cuDNN has kernels for images' few channels
    else:
        a, b = tensors[1:3] if "add" in operation.name else tensors[:2]
        sizes = [size for size in (*a.strides[-2:], *b.strides[-2:], b.dims[-1]) if size > 1]
    return next((size for size in sizes if size * tensors[0].itemsize % 16), None)


def lost_alignment(step: Step) -> Iterator[Finding]:
    found = tuple(o for o in step.operations if step.on_gpu and _odd_size(o) and _gain(step, [o]))
    if found:
        size, multiple = _odd_size(found[0]) or 0, 128 // work.tensors(found[0].arguments)[0].itemsize
        text = (
            f"With a size of {size}, rows are not aligned to 16 bytes, which the fastest kernels need: "
            f"{_named(found[0])} and its like take {duration(_time(found))}, "
            f"at {_share(step, found):.0%} of the ceiling."
        )
        remedy = f"Pad {size} to {-(-size // multiple) * multiple}."
        yield Finding("lost alignment", text, _gain(step, found), place(found[0]), remedy, found)


def names_tensor_cores(kernel: str) -> bool | None:
    if re.search(NAMED_PLAIN, kernel):
        return False
    return True if re.search(NAMED_MATRIX, kernel) else None


def tensor_cores_unused(step: Step) -> Iterator[Finding]:
    found = tuple(
        operation
        for operation in step.operations
        if step.on_gpu and operation.family in ARITHMETIC and operation.precision == "float32"
        if _gain(step, [operation], "tf32") and operation.flops > 20 * operation.bytes
    )
    if found:
        text = (
            f"{_calls(found, 'product')} in fp32 take {duration(_time(found))} with no TF32 kernel, "
            f"most in {_named(found[0])}."
        )
        remedy = 'If less precision will do, use torch.set_float32_matmul_precision("high"), or autocast.'
        yield Finding("tensor cores unused", text, _gain(step, found, "tf32"), place(found[0]), remedy, found)


def memory_bound_chains(step: Step) -> Iterator[Finding]:
    found = [operation for operation in step.operations if operation.fused_us]
    gains: dict[str, float] = defaultdict(float)
    for operation in found:
        gains[operation.pattern] += operation.us - operation.fused_us
    if found:
        worst = max(gains, key=lambda pattern: gains[pattern])
        found.sort(key=lambda operation: operation.pattern != worst)
        text = (
            f"Chains of memory-bound passes take {duration(_time(found))} in {_calls(found, 'operator')}, "
            f"each of which reads its data from memory again. The costliest is {worst}."
        )
        remedy = "Fuse each chain into one kernel, as torch.compile does."
        yield Finding("memory-bound chains", text, sum(gains.values()), place(found[0]), remedy, tuple(found))


def _is_far(step: Step, operation: Operation) -> bool:
    return operation.family != TRANSFER and _share(step, [operation]) < FAR and operation.us > 0


def _is_strided(operation: Operation) -> bool:
    """Whether its operands are not all dense along one axis, so that a warp's loads scatter."""
    large = [
        t
        for t in work.tensors(operation.arguments)
        if t.order and t.bytes > operation.bytes / operation.calls / 8
    ]
    innermost = {(t.order[-1] - len(t.dims), t.strides[t.order[-1]]) for t in large}
    return operation.family == work.ELEMENTWISE and (len(innermost) > 1 or any(s > 1 for _, s in innermost))


def strided_operands(step: Step) -> Iterator[Finding]:
    if found := tuple(o for o in step.operations if step.on_gpu and _is_strided(o) and _is_far(step, o)):
        strides = " and ".join(str(t.strides) for t in work.tensors(found[0].arguments) if t.dims)
        text = (
            f"With strides of {strides}, {_named(found[0])} makes uncoalesced accesses: "
            f"it and its like take {duration(_time(found))}, at {_share(step, found):.0%} of the ceiling."
        )
        remedy = "Keep the operands dense, and in one order."
        yield Finding("uncoalesced access", text, _gain(step, found), place(found[0]), remedy, found)


def far_from_the_ceiling(step: Step) -> Iterator[Finding]:
    by_name: dict[str, list[Operation]] = defaultdict(list)
    for operation in step.operations:
        if _is_far(step, operation):
            by_name[operation.name].append(operation)
    for name, found in by_name.items():
        text = (
            f"{name} takes {duration(_time(found))} in {_calls(found, 'call')}, at {_share(step, found):.0%} "
            f"of its ceiling, most on {work.shapes(found[0].arguments)}."
        )
        remedy = "Try another layout, back end or kernel: case() writes a notebook to race them in."
        yield Finding("far from its ceiling", text, _gain(step, found), place(found[0]), remedy, tuple(found))
