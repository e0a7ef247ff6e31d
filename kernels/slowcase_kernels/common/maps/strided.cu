// out = EXPRESSION(inputs) for any strides, broadcasting included. Threads count through the output in order.
//   UNROLL  packs of each input that a thread asks for before it uses the first
//   RAGGED  rows are not whole packs. A pack that passes a row's end goes element by element: on into the
//           next row, or into nothing if sizes[0] has rounded the width up.

#include "common/maps/strides.cuh"

#define DECLARE_PACKS(x, T, mode) Loaded<mode, T> x##_packs[UNROLL];
#define LOAD_PACK(x, ...) x##_packs[u].load(args.x + place.offset(args.x##_strides), args.x##_strides[0]);
#define TAKE_ITEM(x, T, ...) const T x = x##_packs[u][i];
#define READ_ELEMENT(x, T, ...) const T x = read<T>(args.x + place.offset(args.x##_strides));

DEVICE bool exists(const Arguments& args, Index index) {
    return index < (Index)args.extent && Place(args, index).at[0] < (Index)args.width;
}
DEVICE Place place_or_start(const Arguments& args, Index index) {
    return Place(args, exists(args, index) ? index : 0);
}

extern "C" __global__ void __launch_bounds__(THREADS) NAME(const Arguments args) {
    const Index first = ((Index)blockIdx.x * UNROLL * THREADS + threadIdx.x) * ITEMS, extent = args.extent;
    SCALARS(READ_SCALAR) INPUTS(DECLARE_PACKS) Index targets[UNROLL];
    u32 whole = 0;  // a bit for each pack
#pragma unroll
    for (int u = 0; u < UNROLL; u++) {
        const Index index = first + u * THREADS * ITEMS;
        const Place place(args, index);
        if (index >= extent || (RAGGED && place.at[0] + ITEMS > (Index)args.width)) continue;
        whole |= 1 << u, targets[u] = place.offset(args.out_strides);
        INPUTS(LOAD_PACK)
    }
#pragma unroll
    for (int u = 0; u < UNROLL; u++) {
        if (!(whole >> u & 1)) continue;
        Pack<Out> result;
#pragma unroll
        for (int i = 0; i < ITEMS; i++) {
            INPUTS(TAKE_ITEM)
            result.item[i] = EXPRESSION;
        }
        store(args.out + targets[u], args.out_strides[0], result);
    }
#pragma unroll 1
    for (int u = 0; RAGGED && u < UNROLL; u++) {
        if (whole >> u & 1) continue;
        Pack<Out> result;  // all the loads come first, or each would wait for the store before it
#pragma unroll
        for (int i = 0; i < ITEMS; i++) {
            const Place place = place_or_start(args, first + u * THREADS * ITEMS + i);
            INPUTS(READ_ELEMENT)
            result.item[i] = EXPRESSION;
        }
#pragma unroll
        for (int i = 0; i < ITEMS; i++) {
            const Index index = first + u * THREADS * ITEMS + i;
            if (exists(args, index))
                write<Out>(args.out + Place(args, index).offset(args.out_strides), result.item[i]);
        }
    }
}
