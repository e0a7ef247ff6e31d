"""A one-dimensional plasma between two walls: `sheath`, its NumPy reference and its ladder.

`function.py` is `sheath` itself, and `model.py` has the parameters and the physics. `reference.py` simulates
in NumPy and `simulations.py` on a GPU, with the kernels that `kernels.py` specializes: `stream.cu` and
`solve.cu` for particles in memory, and `resident.cu` for those that fit in registers. `case/` has what only
the casebook uses.
"""
