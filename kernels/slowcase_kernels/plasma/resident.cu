// Many steps in one kernel, with EACH particles in the registers of each thread. Every block solves the
// field for itself, so all that crosses the chip in a step is one sum for each node.
//   GROUP, SPACING  so many nodes' totals lie together, every so many words, to spread over L2's slices

#include "plasma/grid.cuh"

constexpr int ARRIVAL_BITS = 10;

struct Arguments {
    double* particles;  // by species, position or velocity, and particle
    u64* totals;        // by step modulo 2 and node; they start at zero
    double* charges;    // by report and node
    u64 padded;
    double kicks[2];
    u32 steps, unused;
};

struct Shared {
    Grid grid;
    Poisson poisson;
    u64 seen[2][NODES];  // the totals are never cleared, so a step's sum is what they have grown by
};

DEVICE u32 slot(u32 node) {
    return node / GROUP * SPACING + node % GROUP;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) resident(const Arguments args) {
    extern __shared__ Shared shared[];
    auto& [grid, poisson, seen] = shared[0];
    const u32 species = blockIdx.x % 2, first = blockIdx.x / 2 * THREADS + threadIdx.x,
              stride = gridDim.x / 2 * THREADS;
    double* const positions = args.particles + 2 * species * args.padded;
    double* const velocities = positions + args.padded;
    const double kick = species ? args.kicks[1] : args.kicks[0];

    clear(grid);
    for (int node = threadIdx.x; node < NODES; node += THREADS) seen[0][node] = seen[1][node] = 0;
    __syncthreads();
    double x[EACH], v[EACH];
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        const u32 index = first + i * stride;
        x[i] = index < args.padded ? positions[index] : -1;
        v[i] = index < args.padded ? velocities[index] : 0;
        deposit(grid, x[i]);
    }

    for (u32 step = 1; step <= args.steps; step++) {
        __syncthreads();
        // `collect` starts elsewhere in each step, or the compiler would keep its addresses in registers.
        // Two sets of totals take turns: a block that runs ahead must not add to those still being read.
        u64* const totals = args.totals + step % 2 * NODES * SPACING;
        double* const report = args.charges + ((int)step / REPORT_EVERY - 1) * NODES;
#pragma unroll 1
        // begin: exchange
        for (int node = threadIdx.x; node < NODES; node += THREADS) {
            const i64 weight = collect(grid, node, node + step);
            // A total's low bits count the blocks that have added to it, so the sum is its own barrier.
            atomicAdd(totals + slot(node), (u64)(species ? -weight : weight) << ARRIVAL_BITS | 1);
        }
#pragma unroll 1
        for (int node = threadIdx.x; node < NODES; node += THREADS) {
            const u64 before = seen[step % 2][node];
            i64 growth;
            do growth = *(volatile u64*)(totals + slot(node)) - before;
            while ((growth & (1 << ARRIVAL_BITS) - 1) != gridDim.x);
            seen[step % 2][node] = before + growth;
            poisson.sums[node] = growth >> ARRIVAL_BITS;
            if (blockIdx.x == 0 && step % REPORT_EVERY == 0) report[node] = poisson.sums[node] * (1.0 / ONE);
        }
        // end: exchange
        __syncthreads();
        poisson.solve();
        __syncthreads();
        draw_lines(grid, kick, [poisson = &poisson](int node) { return poisson->field(node); });
        __syncthreads();
#pragma unroll
        for (int i = 0; i < EACH; i++) push(grid, x[i], v[i]);
#pragma unroll
        for (int i = 0; i < EACH; i++) deposit(grid, x[i]);
    }

#pragma unroll
    for (int i = 0; i < EACH; i++)
        if (const u32 index = first + i * stride; index < args.padded)
            positions[index] = x[i], velocities[index] = v[i];
}
