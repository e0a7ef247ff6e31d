// torch's two 16-bit float types, without the toolkit's headers, which NVRTC may not have.

#include "common/types.cuh"

struct Half {
    u16 bits;
    Half() = default;
    __device__ Half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
    __device__ operator float() const {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
};

struct BFloat16 {
    u16 bits;
    BFloat16() = default;
    __device__ BFloat16(float value) {
#if __CUDA_ARCH__ >= 800
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
        const u32 word = __float_as_uint(value);
        bits = value != value ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
#endif
    }
    __device__ operator float() const { return __uint_as_float((u32)bits << 16); }
};
