"""Which operator lies inside which, and which forward operator a backward one belongs to."""

import re
from bisect import bisect_right
from collections import defaultdict

from slowcase.model.trace import ApiCall, Operator

# Each back end has an operator of its own, inside one whose arguments are the same for all.
BACK_ENDS = re.compile(r"aten::\w*(conv(olution|\dd|_depthwise)|_attention_(for|back)ward)")
FRONT_ENDS = re.compile(
    r"aten::(convolution(_backward)?|_scaled_dot_product_(flash|efficient|cudnn)_attention\w*)"
)


class Nesting:
    """Operators are known by their place in the list, which is in order of starting."""

    def __init__(self, operators: list[Operator]) -> None:
        self.operators = operators
        self.parents: list[int | None] = []
        self._nodes: list[int | None] = []  # the node of the backward pass that each lies in
        self._forward: dict[int, int] = {}  # by sequence number
        self._threads: dict[int | str, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for index, operator in enumerate(operators):
            starts, indexes = self._threads[operator.thread]
            parent = self._covering(indexes[-1] if indexes else None, operator.start)
            self.parents.append(parent)
            self._nodes.append(
                index if operator.is_backward else None if parent is None else self._nodes[parent]
            )
            if operator.sequence is not None and not operator.is_backward:
                self._forward[operator.sequence] = index  # the last to have a number made its node
            starts.append(operator.start)
            indexes.append(index)

    def _covering(self, index: int | None, time: int) -> int | None:
        while index is not None and self.operators[index].end <= time:
            index = self.parents[index]
        return index

    def caller(self, call: ApiCall) -> int | None:
        """The innermost operator that was running. Some tracers number a call's thread in another way."""
        for thread in [call.thread] if call.thread in self._threads else self._threads:
            starts, indexes = self._threads[thread]
            before = bisect_right(starts, call.start)
            index = self._covering(indexes[before - 1], call.start) if before else None
            if index is not None and (thread == call.thread or self.operators[index].number == call.operator):
                return index
        return None

    def worker(self, index: int) -> int:
        """The operator to credit with what this one does itself."""
        outer: int | None = index
        while outer is not None and not FRONT_ENDS.fullmatch(name := self.operators[outer].name):
            outer = self.parents[outer] if BACK_ENDS.match(name) else None
        return index if outer is None else outer

    def outermost(self, index: int) -> int:
        """Of torch's own operators, and not a node or a compiled region."""
        while (parent := self.parents[index]) is not None and self.operators[parent].name.startswith(
            "aten::"
        ):
            index = parent
        return index

    def is_backward(self, index: int) -> bool:
        return self._nodes[index] is not None

    def forward(self, index: int) -> int | None:
        """Of an operator in the backward pass."""
        node = self._nodes[index]
        sequence = None if node is None else self.operators[node].sequence
        return None if sequence is None else self._forward.get(sequence)
