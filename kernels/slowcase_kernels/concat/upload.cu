// Copies part of a table from the launch's parameters to memory. Unlike a copy from the host, it needs
// no pinned buffer to stay alive, even in a CUDA graph.

#include "common/memory.cuh"

struct Arguments {
    u64* destination;
    u64 count;
    u64 words[CAPACITY / 8];
};

extern "C" __global__ void cat_upload(const __grid_constant__ Arguments args) {
    const u32 index = blockIdx.x * THREADS + threadIdx.x;
    if (index < args.count) args.destination[index] = args.words[index];
}
