// One pass over the particles in memory. Half of the blocks take ions, the others electrons.
//   PUSH, DEPOSIT  what it does with each particle
//   STICKY         turns on `load_sticky`, which only NVIDIA has

#include "plasma/grid.cuh"

#if STICKY
#include "common/access.cuh"
DEVICE double2 load_pair(const double2* address) {
    const uint4 word = load_sticky(address);
    return make_double2(__hiloint2double(word.y, word.x), __hiloint2double(word.w, word.z));
}
#else
DEVICE double2 load_pair(const double2* address) {
    return *address;
}
DEVICE void release(const void* address) {}
#endif

struct Arguments {
    double2* particles;  // by species, position or velocity, and pair of particles
    u64* weights;        // by species and node
    const double* field;
    u64 pairs;
    double kicks[2];
    u32 rounds;        // pairs for each thread
    u32 backwards;     // every other pass starts with what the last one left in the cache
    u32 release_from;  // the first block that releases its sticky lines
};

extern "C" __global__ void __launch_bounds__(THREADS) NAME(const Arguments args) {
    __shared__ Grid grid;
    const u32 block = args.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x, species = block % 2;
    if (PUSH)
        draw_lines(grid, species ? args.kicks[1] : args.kicks[0], [&](int node) { return args.field[node]; });
    if (DEPOSIT) clear(grid);
    __syncthreads();

    const u64 first = (u64)(block / 2) * args.rounds * THREADS, left = (args.pairs - first) / THREADS;
    double2* position = args.particles + 2 * species * args.pairs + first + threadIdx.x;
#pragma unroll 1
    // begin: pass
    for (u32 round = left < args.rounds ? left : args.rounds; round > 0; round--, position += THREADS) {
        double2 x = load_pair(position);
        if (PUSH) {
            double2 v = load_pair(position + args.pairs);
            push(grid, x.x, v.x), push(grid, x.y, v.y);
            position[0] = x, position[args.pairs] = v;
            if (blockIdx.x >= args.release_from) release(position), release(position + args.pairs);
        }
        if (DEPOSIT) deposit(grid, x.x), deposit(grid, x.y);
    }
    // end: pass
    if (!DEPOSIT) return;
    __syncthreads();
    for (int node = threadIdx.x; node < NODES; node += THREADS)
        if (const u32 weight = collect(grid, node, node))
            atomicAdd(args.weights + species * NODES + node, (u64)weight);
}
