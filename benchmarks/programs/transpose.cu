// A transpose in three forms, chosen by -DFORM=naive, conflicted or padded. It prints its own timer's reading.
#include <cstdio>
#include <vector>

__constant__ int rows_a_pass;

__global__ void naive(float* out, const float* in, int n) {
    const int column = blockIdx.x * 32 + threadIdx.x, top = blockIdx.y * 32;
    for (int row = threadIdx.y; row < 32; row += rows_a_pass)
        out[column * n + top + row] = in[(top + row) * n + column];
}

template <int PITCH>
__global__ void tiled(float* out, const float* in, int n) {
    __shared__ float tile[32][PITCH];
    const int x = threadIdx.x, left = blockIdx.x * 32, top = blockIdx.y * 32;
    for (int row = 0; row < 32; row += 8)
        tile[threadIdx.y + row][x] = in[(top + threadIdx.y + row) * n + left + x];
    __syncthreads();
    for (int row = 0; row < 32; row += 8)
        out[(left + threadIdx.y + row) * n + top + x] = tile[x][threadIdx.y + row];
}

#define conflicted tiled<32>
#define padded tiled<33>

int main() {
    const int n = 8192, launches = 50, rows = 8;
    std::vector<float> host(n * n);
    for (int at = 0; at < n * n; at++) host[at] = at % 1000003;
    float *in, *out, milliseconds;
    cudaEvent_t start, end;
    cudaMalloc(&in, 4 * host.size()), cudaMalloc(&out, 4 * host.size());
    cudaEventCreate(&start), cudaEventCreate(&end);
    cudaMemcpyToSymbol(rows_a_pass, &rows, sizeof rows);
    cudaMemcpy(in, host.data(), 4 * host.size(), cudaMemcpyHostToDevice);
    for (int launch = -1; launch < launches; launch++) {
        if (!launch) cudaEventRecord(start);
        FORM<<<dim3(n / 32, n / 32), dim3(32, rows)>>>(out, in, n);
    }
    cudaEventRecord(end);
    if (cudaMemcpy(host.data(), out, 4 * n, cudaMemcpyDeviceToHost)) return 1;
    cudaEventElapsedTime(&milliseconds, start, end);
    printf("answer %.0f\nmicroseconds %.2f\n", host[77], 1000 * milliseconds / launches);
}
