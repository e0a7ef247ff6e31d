// Loads of 16-byte words at any alignment.

#include "common/types.cuh"
#include "common/access.cuh"

// Returns bytes `skip` to `skip + 15` of two neighbouring 16-byte words.
DEVICE uint4 shifted(uint4 low, uint4 high, u32 skip) {
    u32 w0 = low.x, w1 = low.y, w2 = low.z, w3 = low.w, w4 = high.x, w5 = high.y;
    if (skip & 8) w0 = w2, w1 = w3, w2 = w4, w3 = w5, w4 = high.z, w5 = high.w;
    if (skip & 4) w0 = w1, w1 = w2, w2 = w3, w3 = w4, w4 = w5;
    const u32 bits = skip * 8;  // the funnel shift takes this modulo 32
    return make_uint4(__funnelshift_r(w0, w1, bits), __funnelshift_r(w1, w2, bits),
                      __funnelshift_r(w2, w3, bits), __funnelshift_r(w3, w4, bits));
}

// Reads the two aligned words round `address`, so both must lie inside the allocation.
DEVICE uint4 load_misaligned(const void* address) {
    const u32 skip = (u64)address & 15;
    const uint4* word = (const uint4*)((const u8*)address - skip);
    return shifted(word[0], word[1], skip);
}
