// The field from both species' weights, in one block. It clears the weights for the next deposit.
//   Weight  u64 in fixed point, or float in particles

#include "plasma/grid.cuh"

struct Arguments {
    Weight* weights;  // by species and node
    double *field, *charge;
};

DEVICE i64 fixed(u64 weight) {
    return weight;
}
DEVICE i64 fixed(float weight) {
    return weight * ONE;
}

extern "C" __global__ void __launch_bounds__(THREADS) solve(const Arguments args) {
    __shared__ Poisson poisson;
    for (int node = threadIdx.x; node < NODES; node += THREADS) {
        poisson.sums[node] = fixed(args.weights[node]) - fixed(args.weights[NODES + node]);
        args.charge[node] = poisson.sums[node] * (1.0 / ONE);
        args.weights[node] = args.weights[NODES + node] = 0;
    }
    __syncthreads();
    poisson.solve();
    __syncthreads();
    for (int node = threadIdx.x; node < NODES; node += THREADS) args.field[node] = poisson.field(node);
}
