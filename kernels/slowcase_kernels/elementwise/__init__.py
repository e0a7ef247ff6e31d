"""Elementwise arithmetic at memory speed: the fix for the thrust::transform report.

`function.py` is `transform` itself. `expression.py` parses its text, `formula.py` types that and writes it as
CUDA, and `derivatives.py` writes its gradients as more expressions. `planning.py` turns a call into a plan
for the kernels in `common/maps/`. `case/` has what only the casebook uses.
"""
