// C = A B in fp16 or bf16, summed in fp32.
//   BUFFERS     each consumer's, through which C leaves by bulk copy. With none, threads store it themselves.
//   PIECE_ROWS  in a buffer
//   PARTIAL     K is split, and each split's sums are stored as they are
//   INBOX_BYTES for the sums that a cluster's other blocks send
//   BIASED      a row of `bias` is added, before the sums are rounded

#include "gemm/pipeline.cuh"

constexpr u32 PIECE_BYTES = PIECE_ROWS * 128;

struct Arguments {
    Problem problem;
    TensorMap map;
    void* out;
    u64 row_stride, column_stride;
    const u16* bias;

    DEVICE Result<u16> result() const { return {problem, (u16*)out, row_stride, column_stride}; }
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
    if (PARTIAL) store_one_by_one(Result<float>{problem, partials, problem.n, 1}, work, slab, [&](u32 i) { return sums[i]; });
    else store_one_by_one(args.result(), work, slab, [&](u32 i) { return rounded_pair(sums[i], 0); });
}

// The cluster's blocks take groups of eight rows in turn. Each sends its sums of a group to the block that adds it up.
DEVICE void store_joined(const Arguments& args, const Work& work, u32 slab, const Sums& sums, u32 inbox, u32 barrier) {
    constexpr u32 GROUP_BYTES = 16 * 128 * CONSUMERS;
    static_assert(JOINED == 1 || (SLABS == 1 && CLUSTER == 1));
    const u32 groups = min(ROWS, args.problem.m - work.row + 7) / 8, own = inbox + 16 * threadIdx.x;
    const u32 own_groups = (groups + JOINED - 1 - work.split) / JOINED;
    if (threadIdx.x == 0) expect_bytes(barrier, own_groups * JOINED * GROUP_BYTES);
    wait_for_cluster();
#pragma unroll
    for (u32 group = 0; group < ROWS / 8; group++)
        if (group < groups) send_four(own + (group - group % JOINED + work.split) * GROUP_BYTES, barrier, group % JOINED, sums + 4 * group);
    wait(barrier, 0);
#pragma unroll 4
    for (u32 turn = 0; turn < own_groups; turn++) {
        float parts[JOINED][4];
#pragma unroll
        for (u32 rank = 0; rank < JOINED; rank++) load_four(parts[rank], own + (turn * JOINED + rank) * GROUP_BYTES);
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            float sum = 0;
            for (const auto& part : parts) sum += part[i];
            args.result().store(row_of(work, 4 * (turn * JOINED + work.split) + i), column_of(work, slab, i), rounded_pair(sum, 0));
        }
    }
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
            else if constexpr (JOINED > 1) store_joined(args, work, consumer, sums[i], stage.memory + STAGES * STAGE_BYTES, stage.inbox_full());
            else store_directly(args, work, consumer * SLABS + i, sums[i]);
        }
    };
    const auto finish = [] { if (BUFFERS && threadIdx.x % 128 == 0) wait_until_read<0>(); };
    run_pipeline<CONSUMERS * BUFFERS * PIECE_BYTES + INBOX_BYTES, SLABS * ROWS / 2 + 32>(args.problem, consume, finish);
}
