"""Matrix multiplication: `matmul` and `linear`, with their Hopper and Triton kernels.

`function.py` has the public functions, and `paths.py` says which kernels compute a matmul that has no plan.
In fp16 and bf16 on Hopper, `plans.py` plans a call, `costs.py` picks its tiling (`tiling.py`), and
`hopper.py` lays out the launch of `half.cu`. `split_fp32.py` runs fp32 on the same pipeline, through
`single.cu`.

`triton_kernels.py` has the Triton kernels, which `portable.py` launches on either vendor's cards and
`triton_launches.py` puts into plans. `staging.py` multiplies matrices in host memory. `case/` has what only
the casebook uses.
"""
