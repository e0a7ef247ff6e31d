// C = A B in fp16 or bf16, summed in fp32.
//   BUFFERS     each consumer's, through which C leaves. There are none if K is split.
//   IN_BULK     it leaves them by bulk copy, which needs rows of whole 16-byte words
//   PIECE_ROWS  in a buffer
//   PARTIAL     K is split, and each split's sums are stored as they are
//   INBOX_BYTES for the sums that a cluster's other blocks send
//   BIASED      a row of `bias` is added, before the sums are rounded

#include "common/memory.cuh"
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

// Returns the biases of a thread's two columns in a slab, which are eight apart, in one word.
DEVICE u32 biases_of(const Arguments& args, const Work& work, u32 slab) {
    const u32 column = first_column(work, slab), last = args.problem.n - 1;
    return (PARTIAL || JOINED > 1) && work.split
               ? 0
               : args.bias[min(column, last)] | (u32)args.bias[min(column + 8, last)] << 16;
}

DEVICE void add_biases(float* sums, u32 count, u32 biases) {
#pragma unroll
    for (u32 i = 0; BIASED && i < count; i++) sums[i] += widened(biases >> i / 2 % 2 * 16);
}

// Stores a buffer's rows at any alignment.
// Eight threads take a row: seven aligned words, and one each of the elements before and after those.
// A thread's rows are 16 apart, so all are misaligned alike.
DEVICE void store_rows(const Result<u16>& result, u32 buffer, u32 top, u32 rows, u32 left) {
    const u32 lane = threadIdx.x % 8, first = threadIdx.x % 128 / 8;
    const auto place = [&](u32 row, u32 column) {
        return buffer + (first + row) * 128 + (2 * column ^ first % 8 * 16);
    };
    if (result.column_stride != 1 || left + 64 > result.problem.n) {
#pragma unroll 1
        for (u32 i = lane; i < 4 * rows; i += 8)
            result.store(top + first + i / 64 * 16, left + i % 64, load_element(place(i / 64 * 16, i % 64)));
        return;
    }
    u16* start = result.at(top + first, left);
    const u32 head = -(u32)(u64)start % 16 / 2, leftover = (head + 56 + lane) % 64;
#pragma unroll
    for (u32 row = 0; row < rows; row += 16, start += 16 * result.row_stride) {
        const uint4 word = shifted(load_shared(place(row, 8 * lane)),
                                   load_shared(place(row, (8 * lane + 8) % 64)), 2 * head);
        const u16 element = load_element(place(row, leftover));
        const bool is_inside = top + first + row < result.problem.m;
        if (is_inside && lane < 7) store_word(start + head + 8 * lane, word);
        if (is_inside) start[leftover] = element;
    }
}

// Rounds a slab's sums and stores them, a piece at a time, through shared memory.
DEVICE void store_through_buffers(const Arguments& args, const Work& work, u32 slab, Sums& sums, u32 biases,
                                  u32 buffers, u32& turn) {
    const u32 lane = threadIdx.x % 32, word = threadIdx.x % 128 / 32 * 2 + lane / 8 % 2;
    const u32 swizzled = (lane / 16 * 8 + lane % 8) * 128 + (word ^ lane % 8) * 16;
#pragma unroll
    for (u32 top = 0; top < ROWS; top += PIECE_ROWS) {
        const u32 buffer = buffers + turn * PIECE_BYTES, rows = min(PIECE_ROWS, ROWS - top);
        turn = turn + 1 == BUFFERS ? 0 : turn + 1;
#pragma unroll
        for (u32 row = 0; row < rows; row += 16) {
            add_biases(sums + (top + row) / 2, 8, biases);  // all at once, they would spill registers
            store_transposed(buffer + row * 128 + swizzled, sums + (top + row) / 2);
        }
        if (!IN_BULK) {
            sync_warpgroup(slab / SLABS);
            store_rows(args.result(), buffer, work.row + top, rows, work.column + 64 * slab);
            continue;
        }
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

// Stores one split's sums in fp32, for reduce.cu to add up.
DEVICE void store_partial(const Arguments& args, const Work& work, u32 slab, const Sums& sums) {
    const Problem& problem = args.problem;
    float* const partials = (float*)args.out + (u64)work.split * problem.m * problem.n;
    store_one_by_one(Result<float>{problem, partials, problem.n, 1}, work, slab,
                     [&](u32 i) { return sums[i]; });
}

// The cluster's blocks take groups of eight rows in turn. Each sends its sums of a group to the block that adds it up.
DEVICE void store_joined(const Arguments& args, const Work& work, u32 slab, const Sums& sums, u32 inbox,
                         u32 barrier) {
    constexpr u32 GROUP_BYTES = 16 * 128 * CONSUMERS;
    static_assert(JOINED == 1 || (SLABS == 1 && CLUSTER == 1));
    const u32 groups = min(ROWS, args.problem.m - work.row + 7) / 8, own = inbox + 16 * threadIdx.x;
    const u32 own_groups = (groups + JOINED - 1 - work.split) / JOINED;
    if (threadIdx.x == 0) expect_bytes(barrier, own_groups * JOINED * GROUP_BYTES);
    wait_for_cluster();
#pragma unroll
    for (u32 group = 0; group < ROWS / 8; group++)
        if (group < groups)
            send_four(own + (group - group % JOINED + work.split) * GROUP_BYTES, barrier, group % JOINED,
                      sums + 4 * group);
    wait(barrier, 0);
#pragma unroll 4
    for (u32 turn = 0; turn < own_groups; turn++) {
        uint4 parts[JOINED];
#pragma unroll
        for (u32 rank = 0; rank < JOINED; rank++)
            parts[rank] = load_shared(own + (turn * JOINED + rank) * GROUP_BYTES);
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            float sum = 0;
            for (const auto& part : parts) sum += __uint_as_float((&part.x)[i]);
            args.result().store(row_of(work, 4 * (turn * JOINED + work.split) + i), column_of(work, slab, i),
                                rounded_pair(sum, 0));
        }
    }
}

KERNEL matmul_half(const __grid_constant__ Arguments args) {
    if (IN_BULK && threadIdx.x == 32) prefetch(args.map);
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
        u32 biases[SLABS] = {};  // fetched while the last matmuls run
        for (u32 i = 0; BIASED && i < SLABS; i++) biases[i] = biases_of(args, work, consumer * SLABS + i);
        wait_for_products<0>();
        previous.release();
        const u32 buffers = stage.memory + STAGES * STAGE_BYTES + consumer * BUFFERS * PIECE_BYTES;
#pragma unroll
        for (u32 i = 0; i < SLABS; i++) {
            pin(sums[i]);
            if (!BUFFERS) add_biases(sums[i], ROWS / 2, biases[i]);
            if constexpr (BUFFERS > 0)
                store_through_buffers(args, work, consumer * SLABS + i, sums[i], biases[i], buffers, turn);
            else if constexpr (JOINED > 1)
                store_joined(args, work, consumer, sums[i], stage.memory + STAGES * STAGE_BYTES,
                             stage.inbox_full());
            else
                store_partial(args, work, consumer * SLABS + i, sums[i]);
        }
    };
    const auto finish = [] {
        if (IN_BULK && threadIdx.x % 128 == 0) wait_until_read<0>();
    };
    run_pipeline<CONSUMERS * BUFFERS * PIECE_BYTES + INBOX_BYTES, SLABS * ROWS / 2 + 32>(args.problem,
                                                                                         consume, finish);
}
