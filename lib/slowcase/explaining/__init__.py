"""Name the causes of lost time, for `profile`, `explain` and `versus` alike. Nothing here imports torch.

A rule (rules/) looks at a `Step`, and at its rival's if it has one, and gives `Finding`s of the kinds that
kinds.py declares. ranking.py runs the rules and keeps the findings that matter. What matters is a share of
the whole step for a profile, and a share of the gap (gap.py) for a race. pairs.py sets a step's kernels
beside its rival's. side_by_side.py makes the table under an explanation, and leads.py says what to do with no
cause.
"""
