"""Whether a contender's answer is right. docs/checks.md gives the rule.

`referee` runs a race's checks, before timing and again after it. It asks `standard`, which holds the
baseline's answer, to judge each other answer. `accuracy` compares two outputs element by element. Where they
differ by more than plain rounding, `standard` gathers evidence: how far the baseline's own answer moves
(`sensitivity`, kept by the `bands` of the elements' sizes), the precision that it really computes in
(`precision`), whether differing indices pick equal values (`ties`), and whether random answers have the same
statistics (`chance`). `poisoning` exposes a contender that writes nothing, and `shortcuts` one that caches
its answer or ignores an input.
"""
