"""Plain data, which imports neither torch nor pandas.

A race gives `Case`s of `Entry`s (measurements.py). A traced program gives a `Trace` (trace.py), which is
summed up as a `Step` (step.py) with its `Kernel`s (kernels.py). outcomes.py has what `explain`, `verify` and
`versus` gather. stats.py turns samples into intervals and verdicts, and matching.py pairs two runs' kernels.

The dataclasses of measurements.py, step.py, kernels.py and outcomes.py are also the stored forms. To rename
or remove one of their fields takes a new format and a migration: see casebook/migrations.py.
"""
