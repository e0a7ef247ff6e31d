// Evenly spaced particles with near-normal speeds: the same bits as reference.py's `load`.

#include "plasma/portable.cuh"

struct Arguments {
    double* particles;  // by species, position or velocity, and particle
    u64 count, padded, key;
    double spacing, thermal_speeds[2];
};

DEVICE u64 splitmix(u64 key, u64 counter) {
    u64 bits = counter * 0x9E3779B97F4A7C15 + key;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
}

extern "C" __global__ void __launch_bounds__(THREADS) load(const Arguments args) {
    const u64 index = (u64)blockIdx.x * THREADS + threadIdx.x;
    for (int species = 0; species < 2; species++) {
        u32 sum = 6;
        for (int draw = 0; draw < 3; draw++) {
            const u64 bits = splitmix(args.key, 6 * index + 3 * species + draw);
            for (int shift = 0; shift < 64; shift += 16) sum += bits >> shift & 0xffff;
        }
        const bool real = index < args.count;  // the padding starts outside, at rest
        double* x = args.particles + 2 * species * args.padded + index;
        x[0] = real ? index * args.spacing : -1;
        x[args.padded] = real ? (sum / 65536.0 - 6) * args.thermal_speeds[species] : 0;
    }
}
