// C = A B in fp32, from operands that triton_kernels.py has scaled and split in two fp16 parts. To the pipeline they
// are fp16 matrices with twice the K: a stage holds 32 high parts, then their 32 low parts.

#include "gemm/pipeline.cuh"

struct Arguments {
    Problem problem;
    float* out;
    u64 row_stride, column_stride;
    const int *in_row,
        *in_column;    // the bits of the largest magnitude in each row of A, and each column of B
    const int* risks;  // A's and B's
    int risk_limit;    // past which another kernel does the work
};

// Returns the power of two that undoes the scaling of a row with this largest magnitude.
DEVICE int exponent(int largest) {
    return max(largest >> 23, 14) - 141;
}

// Scales in two steps, since the power itself may be out of range.
DEVICE float times_power_of_two(float value, int power) {
    const int half = max(power >> 1, -126), rest = max(power - half, -126);
    return value * __int_as_float(127 + half << 23) * __int_as_float(127 + rest << 23);
}

// The two consumers take turns on the tensor cores, so that one adds while the other multiplies.
// Left alone they can fall into step, and the tensor cores then idle while both add.
DEVICE void wait_for_turn(u32 consumer) {
    asm volatile("bar.sync %0, 256;" ::"r"(2 - consumer) : "memory");
}
DEVICE void pass_turn(u32 consumer) {
    asm volatile("bar.arrive %0, 256;" ::"r"(1 + consumer) : "memory");
}

KERNEL matmul_single(const __grid_constant__ Arguments args) {
    if (args.risks[0] + args.risks[1] > args.risk_limit) return;
    const auto consume = [&](const Work& work, Stage& stage, u32 consumer) {
        Sums total = {}, sums;
        // begin: consume
#pragma unroll 1
        for (u32 step = 0; step < work.steps; step++, stage.advance()) {
            stage.wait_until_full();
            const u32 a = stage.a(), b = stage.b(consumer);
            if (consumer) wait_for_turn(1);
            begin_products();
            for (u32 high = 0, low = 2; high < 2; high++, low++) {  // the small terms first
                multiply(sums, a, low, b, high, high);
                multiply(sums, a, high, b, low, true);
            }
            for (u32 high = 0; high < 2; high++) multiply(sums, a, high, b, high, true);
            commit_products();
            pass_turn(consumer);
            wait_for_products<0>();
            stage.release();
            pin(sums);
#pragma unroll
            for (u32 i = 0; i < ROWS / 2; i++) total[i] += sums[i];  // rounded; a tensor core would truncate
            if (!consumer) wait_for_turn(0);                         // here, since it has the first turn
        }
        // end: consume
        const Problem& problem = args.problem;
        each_place(work, consumer, [&](u32 i, u32 row, u32 column) {
            const int of_row = args.in_row[min(row, problem.m - 1)],
                      of_column = args.in_column[min(column, problem.n - 1)];
            total[i] = times_power_of_two(total[i], exponent(of_row) + exponent(of_column));
        });
        store_one_by_one(Result<float>{problem, args.out, args.row_stride, args.column_stride}, work,
                         consumer, [&](u32 i) { return total[i]; });
    };
    run_pipeline<0, ROWS + 48>(args.problem, consume, [] {});
}
