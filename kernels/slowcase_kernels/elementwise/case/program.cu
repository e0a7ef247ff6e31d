// A whole program, as a reporter would write it: mul on int8, by the reported kernel or with -DWIDE by 16-byte loads.
#include <cstdint>

struct Mul {
    __device__ int8_t operator()(int8_t b) const { return 3 * b; }
};

__global__ void wide(int4* a, const int4* b) {
    const int at = blockIdx.x * blockDim.x + threadIdx.x;
    int4 word = b[at];
    for (int item = 0; item < 16; item++) ((int8_t*)&word)[item] = Mul()(((int8_t*)&word)[item]);
    a[at] = word;
}

// The kernel of the report's day: each thread takes two items, one after the other.
__global__ void two_items(int8_t* a, const int8_t* b) {
    const int at = 2 * blockIdx.x * blockDim.x + threadIdx.x;
    for (int item = 0; item < 2; item++) a[at + item * blockDim.x] = Mul()(b[at + item * blockDim.x]);
}

int main() {
    const int count = 1 << 28;
    int8_t *a, *b;
    if (cudaMalloc(&a, count) || cudaMalloc(&b, count) || cudaMemset(b, 5, count)) return 1;
    for (int launch = 0; launch < 20; launch++) {
#ifdef WIDE
        wide<<<count / 16 / 256, 256>>>((int4*)a, (const int4*)b);
#else
        two_items<<<count / 2 / 256, 256>>>(a, b);
#endif
    }
    return cudaDeviceSynchronize();
}
