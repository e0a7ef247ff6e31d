// All that differs between CUDA and HIP in these kernels.

#include "common/types.cuh"

// Returns the value of the lane `distance` below, among a block's first 32 threads.
DEVICE i64 from_lower_lane(i64 value, int distance) {
#if defined(__HIP__) || defined(__HIPCC_RTC__)
    return __shfl_up(value, distance);
#else
    return __shfl_up_sync(~0u, value, distance);
#endif
}
