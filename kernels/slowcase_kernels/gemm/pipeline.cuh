// What the Hopper kernels share: persistent blocks, in which one thread feeds a ring of stages by bulk
// copy and CONSUMERS warpgroups multiply. A tile of C is ROWS by CONSUMERS x SLABS slabs of 64 columns.
// The tensor cores compute its transpose, because their free extent comes in steps of 16 only for an
// operand that is contiguous along K, as A usually is and B often is not.
//   STAGES    in the ring, each 64 deep in K
//   SHARE_A   so many blocks work side by side in a cluster, and each fetches a part of A for them all
//   SHARE_B   so many blocks work one above the other, and each fetches a part of B for them all
//   JOINED    if over 1, a cluster of so many blocks takes one tile, and each block one split of K

#include "gemm/hopper.cuh"

constexpr u32 COLUMNS = 64 * CONSUMERS * SLABS, SLAB_BYTES = 64 * 128, A_BYTES = ROWS * 128;
constexpr u32 STAGE_BYTES = A_BYTES + COLUMNS * 128, CLUSTER = SHARE_A * SHARE_B;

// These return a block's place in its cluster.
DEVICE u32 place_across() {
    return blockIdx.x % SHARE_A;
}
DEVICE u32 place_down() {
    return blockIdx.x / SHARE_A % SHARE_B;
}

struct Problem {
    TensorMap a, b;
    u32 m, n;
    // Bulk copies are slow past an edge, so the last tiles step back. Overlapping ones write the same bits.
    u32 last_row, last_column;
    u32 down, across;  // clusters' tiles
    u32 band;          // rows of them that are taken together, so that running tiles share cache lines
    u32 steps;         // stages in all of K
    u32 split_steps;   // stages in each split of K
    u32 works;         // tiles times splits
};

// One tile and one split of K. A block takes one after another.
struct Work {
    u32 number, row, column, split, first_step, steps;

    DEVICE Work(const Problem& problem, u32 number) : number(number) {
        const u32 tiles = problem.down * problem.across, in_band = problem.band * problem.across;
        const u32 top = number % tiles / in_band * problem.band,
                  height = min(problem.band, problem.down - top);
        const u32 index = number % tiles - top * problem.across;
        row = min(((top + index % height) * SHARE_B + place_down()) * ROWS, problem.last_row);
        column = min((index / height * SHARE_A + place_across()) * COLUMNS, problem.last_column);
        split = number / tiles, first_step = split * problem.split_steps;
        steps = min(problem.split_steps, problem.steps - first_step);
    }

    DEVICE bool advance(const Problem& problem) {
        if ((number += gridDim.x / CLUSTER) >= problem.works) return false;
        *this = Work(problem, number);
        return true;
    }
};

// A place in the ring. Shared memory holds the stages, then what the kernel adds, then the barriers.
struct Stage {
    u32 memory, barriers, index = 0, parity = 0;

    DEVICE u32 a() const { return memory + index * STAGE_BYTES; }
    DEVICE u32 b(u32 slab) const { return a() + A_BYTES + slab * SLAB_BYTES; }
    DEVICE u32 full() const { return barriers + 16 * index; }
    DEVICE u32 empty() const { return full() + 8; }
    DEVICE u32 inbox_full() const { return barriers + 16 * STAGES; }
    DEVICE void wait_until_full() const { wait(full(), parity); }
    DEVICE void advance() {
        if (++index == STAGES) index = 0, parity ^= 1;
    }

    DEVICE void release() const {
        if (threadIdx.x % 128 >= CLUSTER) return;
        if (CLUSTER == 1)
            arrive(empty());
        else
            arrive_in_block(empty(), threadIdx.x % 128);
    }
};

template <bool ALONG_K, u32 EXTENT, u32 PARTS>
DEVICE void load_operand(u32 to, const TensorMap& map, u32 first, u32 step, u32 barrier, u32 part,
                         u16 blocks) {
    const u32 skip = part * (ALONG_K ? EXTENT : 64) / PARTS;
    if (ALONG_K) load_box<(PARTS > 1)>(to + skip * 128, map, 64 * step, first + skip, barrier, blocks);
#pragma unroll
    for (u32 slab = 0; !ALONG_K && slab < EXTENT / 64; slab++)
        load_box<(PARTS > 1)>(to + slab * SLAB_BYTES + skip * 128, map, first + 64 * slab, 64 * step + skip,
                              barrier, blocks);
}

// Fetches every stage of the block's tiles, each as soon as its place in the ring is free.
DEVICE void produce(const Problem& problem, Work work, Stage stage) {
    constexpr u32 FIRST_ROW = (1 << SHARE_A) - 1,
                  FIRST_COLUMN = ((1 << CLUSTER) - 1) / FIRST_ROW;  // a bit for each block
    const u16 beside = FIRST_ROW << SHARE_A * place_down(), above = FIRST_COLUMN << place_across();
    // begin: produce
    do {
#pragma unroll 1
        for (u32 step = work.first_step; step < work.first_step + work.steps; step++, stage.advance()) {
            wait(stage.empty(), stage.parity ^ 1);
            expect_bytes(stage.full(), STAGE_BYTES);
            load_operand<A_ALONG_K, ROWS, SHARE_A>(stage.a(), problem.a, work.row, step, stage.full(),
                                                   place_across(), beside);
            load_operand<B_ALONG_K, COLUMNS, SHARE_B>(stage.b(0), problem.b, work.column, step, stage.full(),
                                                      place_down(), above);
        }
    } while (work.advance(problem));
    // end: produce
    // The other blocks still arrive at our barriers, so this one must outlive that.
#pragma unroll 1
    for (u32 i = 0; CLUSTER > 1 && i < STAGES; i++, stage.advance()) wait(stage.empty(), stage.parity ^ 1);
}

// Calls `consume(work, stage, consumer)` in each consumer for each of the block's tiles, then `finish()`.
template <u32 EXTRA_BYTES, u32 REGISTERS, class Consume, class Finish>
DEVICE void run_pipeline(const Problem& problem, Consume consume, Finish finish) {
    extern __shared__ __align__(1024) char shared[];
    const u32 memory = __cvta_generic_to_shared(shared), warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    Stage stage = {memory, memory + STAGES * STAGE_BYTES + EXTRA_BYTES};
    if (warp == 4 * CONSUMERS && elected()) prefetch(problem.a), prefetch(problem.b);
    if (warp == 4 * CONSUMERS + 1 && elected()) {
#pragma unroll
        for (u32 i = 0; i < 2 * STAGES; i++)
            init_barrier(stage.barriers + 8 * i, i % 2 ? CONSUMERS * CLUSTER : 1);
        if (JOINED > 1) init_barrier(stage.inbox_full(), 1);
        publish_barriers();
    }
    // Its divisions take a while, so the producer does them while the barriers are being set up.
    Work work(problem, blockIdx.x % JOINED * (gridDim.x / JOINED) + blockIdx.x / (JOINED * CLUSTER));
    if (warp == 4 * CONSUMERS) asm volatile("" ::"r"(work.row), "r"(work.column), "r"(work.steps));
    if (CLUSTER * JOINED > 1) arrive_in_cluster();  // joined blocks wait only when they have sums to send
    if (CLUSTER > 1)
        wait_for_cluster();
    else
        __syncthreads();
    wait_for_the_last_kernel();
    let_the_next_kernel_start();

    constexpr bool REBALANCE = CONSUMERS == 2 && REGISTERS > 168;
    if (warp >= 4 * CONSUMERS) {
        if (REBALANCE) give_registers<(REGISTERS > 232 ? 24 : 40)>();
        if (warp == 4 * CONSUMERS && elected()) produce(problem, work, stage);
    } else {
        if (REBALANCE) take_registers<(REGISTERS > 232 ? 240 : 232)>();
        do consume(work, stage, warp / 4);
        while (work.advance(problem));
        finish();
    }
}

DEVICE u32 first_column(const Work& work, u32 slab) {
    return work.column + 64 * slab + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
}

// These return the place in C of a thread's sum number `i`.
DEVICE u32 row_of(const Work& work, u32 i) {
    return work.row + threadIdx.x % 4 * 2 + i / 4 * 8 + i % 2;
}
DEVICE u32 column_of(const Work& work, u32 slab, u32 i) {
    return first_column(work, slab) + i / 2 % 2 * 8;
}

// Calls `use(i, row, column)` with the place in C of each of a thread's sums, even if that is outside.
template <class Use>
DEVICE void each_place(const Work& work, u32 slab, Use use) {
#pragma unroll
    for (u32 i = 0; i < ROWS / 2; i++) use(i, row_of(work, i), column_of(work, slab, i));
}

template <class T>
struct Result {
    const Problem& problem;
    T* first;
    u64 row_stride, column_stride;

    DEVICE T* at(u32 row, u32 column) const { return first + row * row_stride + column * column_stride; }
    DEVICE void store(u32 row, u32 column, T value) const {
        T* const address = at(row, column);
        if (row < problem.m && column < problem.n) *address = value;
    }
};

template <class T, class Convert>
DEVICE void store_one_by_one(const Result<T>& result, const Work& work, u32 slab, Convert value) {
    each_place(work, slab, [&](u32 i, u32 row, u32 column) { result.store(row, column, value(i)); });
}

#if SHARE_A * SHARE_B * JOINED > 1
#define KERNEL extern "C" __global__ void __cluster_dims__(JOINED* CLUSTER) __launch_bounds__(THREADS, 1)
#else
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 1)
#endif
