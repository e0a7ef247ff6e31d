// out = EXPRESSION(inputs), where some inputs are contiguous along the output's second axis, as transposes are.
// A block takes TILE by TILE elements. It reads those inputs along their own axis into shared memory, and
// from there along the output's. In INPUTS, `tile` is an input's first byte there, or -1 if it needs none.
// sizes[0] and sizes[1] count tiles.

#include "common/maps/strides.cuh"

constexpr u32 ACROSS = TILE / ITEMS,
              PACKS = TILE * ACROSS / THREADS;  // packs in a tile's row, and of a thread

// Each pack's worth of rows is shifted, so that a warp reads a column from different banks.
template <class T>
DEVICE T* in_tile(int tile, u32 row, u32 column) {
    return (T*)(dynamic_shared() + tile) + row * TILE + (column ^ row / ITEMS * ITEMS);
}

#define DECLARE_PACKS(x, T, mode, tile) Loaded<mode, T> x##_packs[PACKS] = {};
#define FIRST(x, inner, outer) \
    x + corner.offset(x##_strides) + (inner) * (Index)x##_strides[0] + (outer) * (Index)x##_strides[1]
// Past an edge a thread reads the tile's first pack, since loads under a condition wait for each other.
#define LOAD_PACK(x, T, mode, tile)                                                             \
    {                                                                                           \
        const Index length = tile < 0 ? width : height, rows = tile < 0 ? height : width;       \
        const Index along = column < length ? column : 0, down = row < rows ? row : 0;          \
        if (tile < 0)                                                                           \
            x##_packs[p].load(FIRST(args.x, along, down), args.x##_strides[0], length - along); \
        else                                                                                    \
            x##_packs[p].load(FIRST(args.x, down, along), 1, length - along);                   \
    }
#define SHARE_PACK(x, T, mode, tile) \
    if (tile >= 0) x##_packs[p].copy_to(in_tile<T>(tile, row, column));
#define TAKE_ITEM(x, T, mode, tile) \
    const T x = tile < 0 ? x##_packs[p][i] : *in_tile<T>(tile, column + i, row);
#define EACH_PACK \
    _Pragma("unroll") for (u32 p = 0, row = threadIdx.x / ACROSS; p < PACKS; p++, row += THREADS / ACROSS)

extern "C" __global__ void __launch_bounds__(THREADS) NAME(const Arguments args) {
    Place corner(args, blockIdx.x);
    corner.at[0] *= TILE, corner.at[1] *= TILE;
    const Index width = args.width - corner.at[0], height = args.extent - corner.at[1];  // from the corner on
    const u32 column = threadIdx.x % ACROSS * ITEMS;
    SCALARS(READ_SCALAR)
    INPUTS(DECLARE_PACKS) EACH_PACK{INPUTS(LOAD_PACK)} EACH_PACK{INPUTS(SHARE_PACK)} __syncthreads();
    EACH_PACK {
        if (column >= width || row >= height) return;
        Pack<Out> result;
#pragma unroll
        for (int i = 0; i < ITEMS; i++) {
            INPUTS(TAKE_ITEM)
            result.item[i] = EXPRESSION;
        }
        store(FIRST(args.out, column, row), args.out_strides[0], result, width - column);
    }
}
