"""What every operation shares: one way to compile, to launch, to keep plans and to meet torch.

An operation's planner turns a call into a plan, which is data (`plans.py`). `calls.py` keeps the plans and
runs them: from Python at first (`memo.py`), and through the C++ launcher in `native/` once that is built.
`runtime.py` loads and launches a kernel, `compiler.py` compiles it, and `disk_cache.py` keeps the binary.

`dispatch.py` says which tensors may be taken from torch, `overlap.py` whether two share memory, and
`torch_internals.py` holds torch's private names. `operators.py` lists what `patch()` overrides,
`tensor_maps.py` describes matrices for bulk copies, and `maps/` has the elementwise kernels that several
operations launch. Nothing here imports an operation.
"""
