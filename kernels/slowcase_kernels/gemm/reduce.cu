// Adds up half.cu's partial sums, always in the same order, and rounds them to TYPE.

#include "common/types.cuh"

struct Arguments {
    const float* partials;
    u16* out;
    u64 row_stride, column_stride;
    u32 count, n, splits, unused;
};

extern "C" __global__ void __launch_bounds__(THREADS) matmul_reduce(const Arguments args) {
    const u32 index = blockIdx.x * THREADS + threadIdx.x;
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
    if (index >= args.count) return;
    float sum = 0;
#pragma unroll 8
    for (u64 split = 0; split < args.splits; split++) sum += args.partials[split * args.count + index];
    u16 rounded;
    asm("cvt.rn." TEXT(TYPE) ".f32 %0, %1;" : "=h"(rounded) : "f"(sum));
    args.out[index / args.n * args.row_stride + index % args.n * args.column_stride] = rounded;
}
