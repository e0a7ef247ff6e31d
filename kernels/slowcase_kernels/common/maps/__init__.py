"""Kernels that map arrays to an array, element by element, whatever their strides.

`transform` runs its expressions through them, and `cat` and `matmul` their copies. `mapping.py` plans
`map.cu`, which is for flat arrays. `strides.py` chooses among that, `strided.cu` for any strides, and
`turned.cu` for transposed inputs. `functions.cuh` has the functions that an expression may call.
"""
