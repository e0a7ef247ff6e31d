// Enough of CUDA to run the kernels that move memory on a CPU. It stands in for access.cuh, and checks every access.

// No standard header: they would take nine tenths of each build.
#define memcpy __builtin_memcpy
#define memset __builtin_memset

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
// A block runs twice: every thread up to its one barrier, then every thread to the end.
#define __syncthreads() \
    if (!past_barrier) return

template <class T>
static T max(T a, T b) {
    return a < b ? b : a;
}
template <class T>
static T min(T a, T b) {
    return a < b ? a : b;
}
struct uint2 {
    u32 x, y;
};
struct uint4 {
    u32 x, y, z, w;
};
struct Range {
    const u8 *begin, *end;
};

static struct {
    u32 x;
} threadIdx, blockIdx, gridDim;
static bool past_barrier;
alignas(16) static u8 block_memory[1 << 18];
static u32 block_bytes;
static const Range *readable, *readable_end;
static Range writable;
static u8* writes;  // a count for each output byte
static int faults;

static uint4 make_uint4(u32 x, u32 y, u32 z, u32 w) {
    return {x, y, z, w};
}
static u32 __umulhi(u32 a, u32 b) {
    return (u64)a * b >> 32;
}
static u64 __umul64hi(u64 a, u64 b) {
    return (unsigned __int128)a * b >> 64;
}
static u32 __funnelshift_r(u32 low, u32 high, u32 shift) {
    return ((u64)high << 32 | low) >> shift % 32;
}
static u32 __funnelshift_lc(u32 low, u32 high, u32 shift) {
    return ((u64)high << 32 | low) << min(shift, 32u) >> 32;
}
static u32 __byte_perm(u32 a, u32 b, u32 selector) {
    u32 result = 0;
    for (int i = 0; i < 4; i++) result |= (((u64)b << 32 | a) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
    return result;
}

#define MATH(name)                     \
    static float name(float x) {       \
        return __builtin_##name##f(x); \
    }                                  \
    static double name(double x) {     \
        return __builtin_##name(x);    \
    }
MATH(fabs)
MATH(exp)
MATH(log)
MATH(sqrt)
MATH(sin)
MATH(cos)
MATH(tanh)
MATH(erf)
template <class T>
static T rsqrt(T x) {
    return 1 / sqrt(x);
}
template <class T>
static T pow(T a, T b) {
    return __builtin_pow(a, b);
}
static u32 __float_as_uint(float x) {
    return __builtin_bit_cast(u32, x);
}
static float __uint_as_float(u32 x) {
    return __builtin_bit_cast(float, x);
}

static void fetch(void* to, const u8* from, u32 bytes, u32 alignment) {
    const Range* range = readable;
    while (range < readable_end && !(range->begin <= from && from + bytes <= range->end)) range++;
    if ((u64)from % alignment || range == readable_end)
        faults++;
    else
        memcpy(to, from, bytes);
}

template <class T>
static void store_unit(u8* address, T value) {
    if ((u64)address % sizeof(T) || address < writable.begin || address + sizeof(T) > writable.end)
        return (void)faults++;
    memcpy(address, &value, sizeof(T));
    for (u32 i = 0; writes && i < sizeof(T); i++) writes[address - writable.begin + i]++;
}

static uint4 load_word(const void* address) {
    uint4 word = {};
    fetch(&word, (const u8*)address, 16, 16);
    return word;
}

static u8 load_byte(const u8* address) {
    u8 byte = 0;
    fetch(&byte, address, 1, 1);
    return byte;
}

template <class T>
static T load_unit(const u8* address) {
    T unit = {};
    fetch(&unit, address, sizeof unit, sizeof unit);
    return unit;
}

static void copy_async(u8* shared, const u8* global, u32 bytes) {
    const u64 slot = shared - block_memory;
    if (past_barrier) return;
    if (slot % 16 || slot >= block_bytes || slot + 16 > block_bytes) return (void)faults++;
    fetch(shared, global, 16, 16);  // compute-sanitizer checks all of it
    memset(shared + bytes, 0, 16 - bytes);
}

static uint4 load_sticky(const void* address) {
    return load_word(address);
}
static void release(const void*) {}
static void store_word(void* address, uint4 word) {
    store_unit((u8*)address, word);
}
static u8* dynamic_shared() {
    return block_memory;
}
static const u8* through_l1(const void* parameter) {
    return (const u8*)parameter;
}
static void wait_for_copies() {}

#define EMULATE(kernel, passes)                                                                     \
    extern "C" int emulate(const Arguments* args, u32 blocks, u32 shared, Range* ranges, u32 count, \
                           u8* counts) {                                                            \
        readable = ranges + 1, readable_end = ranges + count;                                       \
        writable = ranges[0], writes = counts, faults = 0, gridDim.x = blocks;                      \
        for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {                                   \
            memset(block_memory, 0xcd, block_bytes = shared);                                       \
            for (int pass = 0; pass < passes; pass++)                                               \
                for (past_barrier = pass, threadIdx.x = 0; threadIdx.x < THREADS; threadIdx.x++)    \
                    kernel(*args);                                                                  \
        }                                                                                           \
        return faults;                                                                              \
    }
