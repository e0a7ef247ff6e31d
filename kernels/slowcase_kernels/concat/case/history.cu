// torch.cat's history as one kernel: a row of blocks for each input, each thread loading ITEMS elements
// at once and storing them one by one.

#include "common/memory.cuh"

using T = Element;

struct Input {
    const T* data;
    u32 count;  // elements in all
    u32 width;  // elements in a row
    u32 start;  // its first column in the output
    u32 unused;
};

struct Arguments {
    T* out;
    u32 out_width;
    u32 blocks;  // for each input
    Input inputs[BATCH];
};

struct alignas(sizeof(T) * ITEMS) Pack {
    T item[ITEMS];
};

extern "C" __global__ void __launch_bounds__(THREADS) NAME(const __grid_constant__ Arguments args) {
    const Input input = args.inputs[blockIdx.x / args.blocks];
    const auto place = [&](u32 index) {
        return args.out + (u64)(index / input.width) * args.out_width + input.start + index % input.width;
    };
    const u32 step = args.blocks * THREADS * ITEMS;
    u32 index = (blockIdx.x % args.blocks * THREADS + threadIdx.x) * ITEMS;
    // begin: loop
#pragma unroll 1
    for (; index + ITEMS <= input.count; index += step) {
        const Pack pack = *(const Pack*)(input.data + index);
        for (int i = 0; i < ITEMS; i++) *place(index + i) = pack.item[i];
    }
    // end: loop
#pragma unroll 1
    for (; ITEMS > 1 && index < input.count; index++) *place(index) = input.data[index];
}
