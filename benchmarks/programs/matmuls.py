"""Run fp32 matmuls, which the setting CUPY_TF32=1 moves to the tensor cores."""

import cupy

a = cupy.ones((4096, 4096), cupy.float32)
for _ in range(20):
    result = a @ a
print(result[0, 0])
