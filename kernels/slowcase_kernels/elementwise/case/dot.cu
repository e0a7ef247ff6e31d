// The dot product of two aligned arrays of T, in two launches and always in the same order.

#include "common/memory.cuh"

constexpr int ITEMS = 16 / sizeof(T);
struct alignas(16) Pack {
    T item[ITEMS];
};
struct Arguments {
    const T* a;
    const T* b;
    T* partials;  // one for each block of the first launch
    T* out;
    i64 count;
    i64 blocks;
};

// Returns the block's total, in thread 0.
__device__ T block_sum(T sum) {
    __shared__ T warps[THREADS / 32];
    for (int reach = 16; reach; reach /= 2) sum += __shfl_down_sync(~0u, sum, reach);
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = sum;
    __syncthreads();
    if (threadIdx.x == 0)
        for (int warp = 1; warp < THREADS / 32; warp++) sum += warps[warp];
    return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS) dot_partials(const Arguments args) {
    const i64 packs = args.count / ITEMS;
    const i64 first = (i64)blockIdx.x * (STEPS * THREADS) + threadIdx.x;
    T sum = 0;
#pragma unroll 2
    for (i64 pack = first; pack < min(packs, first + STEPS * THREADS); pack += THREADS) {
        const Pack a = ((const Pack*)args.a)[pack], b = ((const Pack*)args.b)[pack];
        for (int i = 0; i < ITEMS; i++) sum = fma(a.item[i], b.item[i], sum);
    }
    if (const i64 tail = packs * ITEMS + first; first < ITEMS && tail < args.count)
        sum += args.a[tail] * args.b[tail];
    sum = block_sum(sum);
    if (threadIdx.x == 0) args.partials[blockIdx.x] = sum;
}

extern "C" __global__ void __launch_bounds__(THREADS) dot_total(const Arguments args) {
    T sum = 0;
#pragma unroll 16
    for (i64 block = threadIdx.x; block < args.blocks; block += THREADS) sum += args.partials[block];
    sum = block_sum(sum);
    if (threadIdx.x == 0) *args.out = sum;
}
