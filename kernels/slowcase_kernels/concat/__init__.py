"""Concatenation at copy speed: the fix for the torch.cat report.

`function.py` is `cat` itself, and `plans.py` plans one call of it. `layout.py` describes that call in bytes,
and `paths.py` chooses the kernel: `words.cu` for wide inputs, or `tiles.cu` for narrow ones, each planned by
the Python file of its name. `launches.py` hands either its table of inputs. `case/` has what only the
casebook uses.
"""
