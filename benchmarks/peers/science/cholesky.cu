// Each lane keeps one row in registers, and N lanes share a matrix.

extern "C" __global__ void cholesky(const Wide *RESTRICT matrices, Wide *RESTRICT factors) {
    const int first = (blockIdx.x * blockDim.x + threadIdx.x) * (N / 4), row = threadIdx.x % N;
    Wide a[N / 4];
    for (int i = 0; i < N / 4; i++) a[i] = matrices[first + i];
#pragma unroll
    for (int k = 0; k < N; k++) {
        float &own = a[k / 4].at[k % 4];
        const float scale = rsqrt(__shfl_sync(ALL_LANES, own, k, N));
        own = row >= k ? own * scale : 0;
#pragma unroll
        for (int j = k + 1; j < N; j++) a[j / 4].at[j % 4] -= own * __shfl_sync(ALL_LANES, own, j, N);
    }
    for (int i = 0; i < N / 4; i++) factors[first + i] = a[i];
}
