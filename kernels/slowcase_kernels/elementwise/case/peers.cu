// Thrust and CUB on the report's operations, for one ELEMENT type. Built with nvcc.

#include <cub/device/device_reduce.cuh>
#include <cub/device/device_transform.cuh>
#include <cuda/functional>
#include <cuda/std/tuple>
#include <thrust/execution_policy.h>
#include <thrust/inner_product.h>
#include <thrust/iterator/zip_iterator.h>
#include <thrust/transform.h>
#include <thrust/zip_function.h>

#include <cstdint>
#include <string_view>

using T = ELEMENT;
enum Library { THRUST, THRUST_COPYABLE, CUB };

struct Call {
    const char* op;
    int library;
    T *x, *y, *z, *out;
    int64_t count;
    int scalar;
    cudaStream_t stream;
    char* scratch;
    size_t scratch_bytes;
};

struct Copy {
    __device__ T operator()(T b) const { return b; }
};
struct Mul {
    T s;
    __device__ T operator()(T b) const { return s * b; }
};
struct Add {
    __device__ T operator()(T b, T c) const { return b + c; }
};
struct Triad {
    T s;
    __device__ T operator()(T b, T c) const { return b + s * c; }
};
struct Nstream {
    T s;
    __device__ T operator()(T a, T b, T c) const { return a + b + s * c; }
};

// Three inputs go through a zip iterator, which Thrust unpacks again for CUB.
template <class F, class... Inputs>
void thrust_transform(const Call& call, F f, T* x, Inputs... more) {
    const auto policy = thrust::cuda::par_nosync.on(call.stream);
    if constexpr (sizeof...(more) < 2) {
        thrust::transform(policy, x, x + call.count, more..., call.out, f);
    } else {
        const auto zipped = thrust::make_zip_iterator(x, more...);
        thrust::transform(policy, zipped, zipped + call.count, call.out, thrust::make_zip_function(f));
    }
}

template <class F, class... Inputs>
cudaError_t transform(const Call& call, F f, Inputs... inputs) {
    if (call.library == CUB)
        return cub::DeviceTransform::Transform(cuda::std::make_tuple(inputs...), call.out, call.count, f,
                                               call.stream);
    if (call.library == THRUST)
        thrust_transform(call, f, inputs...);
    else
        thrust_transform(call, cuda::proclaim_copyable_arguments(f), inputs...);
    return cudaGetLastError();
}

#if FLOATING
// Lends Thrust the caller's scratch memory, so that its time holds no cudaMalloc.
struct Lender {
    using value_type = char;
    const Call& call;
    char* allocate(std::ptrdiff_t bytes) {
        if ((size_t)bytes > call.scratch_bytes) throw std::bad_alloc();
        return call.scratch;
    }
    void deallocate(char*, size_t) {}
};

struct Product {
    __device__ T operator()(cuda::std::tuple<T, T> pair) const {
        return cuda::std::get<0>(pair) * cuda::std::get<1>(pair);
    }
};

// Thrust returns the sum to the host, so for it `out` is host memory.
cudaError_t dot(const Call& call) {
    if (call.library == CUB) {
        size_t bytes = call.scratch_bytes;
        return cub::DeviceReduce::TransformReduce(
            call.scratch, bytes, thrust::make_zip_iterator(call.x, call.y), call.out, call.count,
            cuda::std::plus<T>(), Product(), T(0), call.stream);
    }
    Lender lender{call};
    *call.out = thrust::inner_product(thrust::cuda::par_nosync(lender).on(call.stream), call.x,
                                      call.x + call.count, call.y, T(0));
    return cudaGetLastError();
}
#endif

cudaError_t dispatch(const Call& call) {
    const std::string_view op = call.op;
    const T s = call.scalar;
    if (op == "mul") return transform(call, Mul{s}, call.x);
    if (op == "add") return transform(call, Add{}, call.x, call.y);
    if (op == "triad") return transform(call, Triad{s}, call.x, call.y);
#if FLOATING
    if (op == "copy") return transform(call, Copy{}, call.x);
    if (op == "dot") return dot(call);
#else
    if (op == "nstream") return transform(call, Nstream{s}, call.x, call.y, call.z);
#endif
    return cudaErrorNotSupported;
}

// Returns null, or what went wrong.
extern "C" const char* run(const Call* call) {
    try {
        const cudaError_t status = dispatch(*call);
        return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
    } catch (const std::exception&) {
        return "Thrust threw an exception";
    }
}

extern "C" int thrust_version() {
    return THRUST_VERSION;
}
extern "C" int cub_version() {
    return CUB_VERSION;
}
