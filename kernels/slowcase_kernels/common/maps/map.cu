// out[i] = EXPRESSION(inputs[i]): every rung of the ladder, and `transform` on flat arrays.
// The prelude sets Out, EXPRESSION, the lists INPUTS, UNIFORMS and SCALARS, and the shape of the work:
//   ITEMS   elements in one load or store
//   UNROLL  loads from each input that a thread issues before it uses the first
//   STEPS   times a thread repeats that, one after the other
// RAGGED is 0 where the arrays are whole tiles and nothing else. STICKY turns on `load_sticky`.

#include "common/memory.cuh"
#include "common/numbers.cuh"
#include "common/maps/functions.cuh"
#include "common/maps/operands.cuh"

struct Arguments {
    Out* out;          // like each input, it points at the first pack
    i64 head;          // elements before that
    i64 packs;         // whole packs of ITEMS elements
    i64 tail;          // elements after them
    i64 release_from;  // the first block that releases its sticky lines
    INPUTS(POINTER) UNIFORMS(POINTER) SCALARS(SCALAR)
};

template <bool ALIGNED, bool WHOLE, class T>
DEVICE Pack<T> load(const T* first) {
    Pack<T> pack;
    if constexpr (sizeof pack == 16) {
        const uint4 word = !ALIGNED          ? load_misaligned(first)
                           : STICKY && WHOLE ? load_sticky(first)
                                             : *(const uint4*)first;
        memcpy(&pack, &word, 16);
    } else if constexpr (ALIGNED) {
        pack = *(const Pack<T>*)first;
    } else {
        for (int i = 0; i < ITEMS; i++) pack.item[i] = first[i];
    }
    return pack;
}

template <class T>
DEVICE void store(T* first, Pack<T> pack) {
    if constexpr (sizeof pack == 16) {
        uint4 word;
        memcpy(&word, &pack, 16);
        store_word(first, word);
    } else {
        *(Pack<T>*)first = pack;
    }
}

#define READ_UNIFORM(x, T) const T x = *args.x;
#define READ_ELEMENT(x, T, aligned) const T x = args.x[index];
#define DECLARE_PACKS(x, T, aligned) Pack<T> x##_packs[UNROLL];
#define LOAD_PACK(x, T, aligned) x##_packs[u] = load<aligned, WHOLE>(args.x + pack * ITEMS);
#define RELEASE(x, T, aligned) \
    if (aligned && sizeof(Pack<T>) == 16) release(args.x + pack * ITEMS);
#define TAKE_ITEM(x, T, aligned) const T x = x##_packs[u].item[i];

constexpr int TILE = STEPS * UNROLL * THREADS;  // packs in a block

// Only the last block can be short, so the others check no bounds.
template <bool WHOLE>
DEVICE void map_tile(const Arguments& args) {
    SCALARS(READ_SCALAR)
    UNIFORMS(READ_UNIFORM)
#pragma unroll 4
    for (int step = 0; step < STEPS; step++) {
        const i64 first = (i64)blockIdx.x * TILE + threadIdx.x + step * UNROLL * THREADS;
        INPUTS(DECLARE_PACKS)
#pragma unroll
        for (int u = 0; u < UNROLL; u++) {
            const i64 pack = first + u * THREADS;
            if (WHOLE || pack < args.packs) {
                INPUTS(LOAD_PACK)
            }
        }
#pragma unroll
        for (int u = 0; u < UNROLL; u++) {
            const i64 pack = first + u * THREADS;
            Pack<Out> result;
#pragma unroll
            for (int i = 0; i < ITEMS; i++) {
                INPUTS(TAKE_ITEM)
                result.item[i] = EXPRESSION;
            }
            if (WHOLE || pack < args.packs) store(args.out + pack * ITEMS, result);
            if (STICKY && WHOLE && blockIdx.x >= args.release_from) {
                INPUTS(RELEASE)
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) NAME(const Arguments args) {
#if RAGGED
    if (blockIdx.x == gridDim.x - 1) {
        map_tile<false>(args);
        SCALARS(READ_SCALAR)
        UNIFORMS(READ_UNIFORM)
#pragma unroll 1
        for (i64 edge = threadIdx.x - args.head; edge < args.tail; edge += THREADS) {
            const i64 index = edge < 0 ? edge : edge + args.packs * ITEMS;
            INPUTS(READ_ELEMENT)
            args.out[index] = EXPRESSION;
        }
        return;
    }
#endif
    map_tile<true>(args);
}
