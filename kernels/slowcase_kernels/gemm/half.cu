// C = A B in fp16 or bf16, summed in fp32.
//   BUFFERS     each consumer's, through which C leaves by bulk copy. With none, threads store it themselves.
//   PIECE_ROWS  in a buffer
//   PARTIAL     K is split, and each split's sums are stored as they are
//   BIASED      a row of `bias` is added, before the sums are rounded

#include "gemm/pipeline.cuh"

constexpr u32 PIECE_BYTES = PIECE_ROWS * 128;

struct Arguments {
    Problem problem;
    TensorMap map;
    void* out;
    u64 row_stride, column_stride;
    const u16* bias;
};

// A thread's sums in a slab lie in two columns, eight apart.
DEVICE u32 biases_of(const Arguments& args, const Work& work, u32 slab) {
    const u32 column = first_column(work, slab), last = args.problem.n - 1;
    return (PARTIAL || JOINED > 1) && work.split ? 0 : args.bias[min(column, last)] | (u32)args.bias[min(column + 8, last)] << 16;
}

DEVICE void store_in_bulk(const Arguments& args, const Work& work, u32 slab, const Sums& sums, u32 buffers, u32& turn) {
    const u32 lane = threadIdx.x % 32, word = threadIdx.x % 128 / 32 * 2 + lane / 8 % 2;
    const u32 swizzled = (lane / 16 * 8 + lane % 8) * 128 + (word ^ lane % 8) * 16;
#pragma unroll
    for (u32 top = 0; top < ROWS; top += PIECE_ROWS) {
        const u32 buffer = buffers + turn * PIECE_BYTES, rows = min(PIECE_ROWS, ROWS - top);
        turn = turn + 1 == BUFFERS ? 0 : turn + 1;
#pragma unroll
        for (u32 row = 0; row < rows; row += 16) store_transposed(buffer + row * 128 + swizzled, sums + (top + row) / 2);
        show_to_bulk_copies();
        if (threadIdx.x % 128 == 0) wait_until_read<BUFFERS ? BUFFERS - 2 : 0>();  // frees the next buffer
        sync_warpgroup(slab / SLABS);
        if (threadIdx.x % 128 != 0) continue;
#pragma unroll
        for (u32 row = 0; row < rows; row += BOX_ROWS)
            store_box(args.map, work.column + 64 * slab, work.row + top + row, buffer + row * 128);
        commit_stores();
    }
}

DEVICE void store_directly(const Arguments& args, const Work& work, u32 slab, const Sums& sums) {
    const Problem& problem = args.problem;
    float* const partials = (float*)args.out + (u64)work.split * problem.m * problem.n;
    if (PARTIAL) store_one_by_one(problem, work, slab, partials, problem.n, 1, [&](u32 i) { return sums[i]; });
    else store_one_by_one(problem, work, slab, (u16*)args.out, args.row_stride, args.column_stride,
                          [&](u32 i) { return rounded_pair(sums[i], 0); });
}

// The cluster's blocks swap sums through their stages, which are spent. Each adds up some rows, eight at a time.
DEVICE void store_joined(const Arguments& args, const Work& work, u32 slab, const Sums& sums, u32 stages) {
    constexpr u32 GROUP_BYTES = 16 * 128 * CONSUMERS;
    static_assert(JOINED == 1 || (SLABS == 1 && CLUSTER == 1 && ROWS / 8 * GROUP_BYTES <= STAGES * STAGE_BYTES));
    const u32 own = stages + 16 * threadIdx.x;
    sync_consumers();
#pragma unroll
    for (u32 group = 0; group < ROWS / 8; group++) store_four(own + group * GROUP_BYTES, sums + 4 * group);
    share_with_cluster();
    for (u32 group = work.split; group < ROWS / 8; group += JOINED) {
        float parts[JOINED][4];
#pragma unroll
        for (u32 rank = 0; rank < JOINED; rank++) load_four_from_block(parts[rank], own + group * GROUP_BYTES, rank);
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            float sum = 0;
            for (const auto& part : parts) sum += part[i];
            const u32 row = row_of(work, 4 * group + i), column = column_of(work, slab, i);
            u16* const address = (u16*)args.out + row * args.row_stride + column * args.column_stride;
            if (row < args.problem.m && column < args.problem.n) *address = rounded_pair(sum, 0);
        }
    }
    share_with_cluster();  // a block's memory must outlive the others' loads
}

KERNEL matmul_half(const __grid_constant__ Arguments args) {
    if (BUFFERS && threadIdx.x == 32) prefetch(args.map);
    u32 turn = 0;
    const auto consume = [&](const Work& work, Stage& stage, u32 consumer) {
        Sums sums[SLABS];
        Stage previous = stage;
        // begin: consume
#pragma unroll 1
        for (u32 step = 0; step < work.steps; step++, previous = stage, stage.advance()) {
            stage.wait_until_full();
            begin_products();
            for (u32 slice = 0; slice < 4; slice++)
                for (u32 i = 0; i < SLABS; i++)
                    multiply(sums[i], stage.a(), slice, stage.b(consumer * SLABS + i), slice, step | slice);
            commit_products();
            wait_for_products<1>();  // this step's stay in flight
            if (step) previous.release();
        }
        // end: consume
        u32 biases[SLABS];  // fetched while the last products run
        for (u32 i = 0; BIASED && i < SLABS; i++) biases[i] = biases_of(args, work, consumer * SLABS + i);
        wait_for_products<0>();
        previous.release();
        const u32 buffers = stage.memory + STAGES * STAGE_BYTES + consumer * BUFFERS * PIECE_BYTES;
#pragma unroll
        for (u32 i = 0; i < SLABS; i++) {
            pin(sums[i]);
#pragma unroll
            for (u32 j = 0; BIASED && j < ROWS / 2; j++) sums[i][j] += widened(biases[i] >> j / 2 % 2 * 16);
            if constexpr (BUFFERS > 0) store_in_bulk(args, work, consumer * SLABS + i, sums[i], buffers, turn);
            else if constexpr (JOINED > 1) store_joined(args, work, consumer, sums[i], stage.memory);
            else store_directly(args, work, consumer * SLABS + i, sums[i]);
        }
    };
    const auto finish = [] { if (BUFFERS && threadIdx.x % 128 == 0) wait_until_read<0>(); };
    run_pipeline<CONSUMERS * BUFFERS * PIECE_BYTES, SLABS * ROWS / 2 + 32>(args.problem, consume, finish);
}
