// This header stands in for HIP's, so that compiling for AMD needs no ROCm. It defines the part of the device
// interface that the disassembly view offers, in terms of clang's built-ins.
// Atomics are relaxed and of agent scope, as in HIP's own headers.

#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __host__ __attribute__((host))
#define __shared__ __attribute__((shared))
#define __constant__ __attribute__((constant))
#define __forceinline__ inline __attribute__((always_inline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(threads, ...) __attribute__((amdgpu_flat_work_group_size(1, threads)))
#define BUILT_IN __device__ __forceinline__

struct dim3 {
    unsigned x, y, z;
};
#define AXES(name)                                                                                  \
    dim3 {                                                                                          \
        __builtin_amdgcn_##name##_x(), __builtin_amdgcn_##name##_y(), __builtin_amdgcn_##name##_z() \
    }
#define threadIdx AXES(workitem_id)
#define blockIdx AXES(workgroup_id)
#define blockDim AXES(workgroup_size)
#define gridDim                                                                                        \
    dim3 {                                                                                             \
        AXES(grid_size).x / blockDim.x, AXES(grid_size).y / blockDim.y, AXES(grid_size).z / blockDim.z \
    }

#define VECTORS(name, T)                                  \
    struct alignas(2 * sizeof(T)) name##2 {               \
        T x, y;                                           \
    };                                                    \
    struct alignas(16) name##4 {                          \
        T x, y, z, w;                                     \
    };                                                    \
    BUILT_IN name##2 make_##name##2(T x, T y) {           \
        return {x, y};                                    \
    }                                                     \
    BUILT_IN name##4 make_##name##4(T x, T y, T z, T w) { \
        return {x, y, z, w};                              \
    }
VECTORS(int, int)
VECTORS(uint, unsigned)
VECTORS(float, float)
VECTORS(double, double)

BUILT_IN void __threadfence() {
    __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent");
}
BUILT_IN void __syncthreads() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

#define ATOMIC(name, operation)                                                                         \
    template <class T, class U>                                                                         \
    BUILT_IN T name(T* address, U value) {                                                              \
        return __hip_atomic_##operation(address, (T)value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT); \
    }
ATOMIC(atomicAdd, fetch_add)
ATOMIC(atomicMin, fetch_min)
ATOMIC(atomicMax, fetch_max)
ATOMIC(atomicExch, exchange)
ATOMIC(atomicAnd, fetch_and)
ATOMIC(atomicOr, fetch_or)
ATOMIC(atomicXor, fetch_xor)

template <class T, class U, class V>
BUILT_IN T atomicCAS(T* address, U compared, V value) {
    T found = compared;
    __hip_atomic_compare_exchange_strong(address, &found, (T)value, __ATOMIC_RELAXED, __ATOMIC_RELAXED,
                                         __HIP_MEMORY_SCOPE_AGENT);
    return found;
}

BUILT_IN int __lane_id() {
    return __builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, 0));
}
template <class T>
BUILT_IN T __shfl(T value, int lane) {
    struct Words {
        int word[sizeof(T) / 4];
    } words = __builtin_bit_cast(Words, value);
    for (int& word : words.word) word = __builtin_amdgcn_ds_bpermute(4 * lane, word);
    return __builtin_bit_cast(T, words);
}
template <class T>
BUILT_IN T __shfl_xor(T value, int mask) {
    return __shfl(value, __lane_id() ^ mask);
}
template <class T>
BUILT_IN T __shfl_up(T value, int distance) {
    return __shfl(value, __lane_id() - (__lane_id() < distance ? 0 : distance));
}

BUILT_IN unsigned __float_as_uint(float value) {
    return __builtin_bit_cast(unsigned, value);
}
BUILT_IN float __uint_as_float(unsigned bits) {
    return __builtin_bit_cast(float, bits);
}
BUILT_IN int __double2loint(double value) {
    return __builtin_bit_cast(long long, value);
}
BUILT_IN int __double2hiint(double value) {
    return __builtin_bit_cast(long long, value) >> 32;
}
BUILT_IN float fmaf(float a, float b, float c) {
    return __builtin_fmaf(a, b, c);
}
BUILT_IN double fma(double a, double b, double c) {
    return __builtin_fma(a, b, c);
}
template <class T, class U>
BUILT_IN auto min(T a, U b) {
    return a < b ? a : b;
}
template <class T, class U>
BUILT_IN auto max(T a, U b) {
    return a < b ? b : a;
}

#undef BUILT_IN
#undef VECTORS
#undef ATOMIC
