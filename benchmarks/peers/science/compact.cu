// A block reserves its places with one atomic, and packs its values in shared memory first.

extern "C" __global__ void __launch_bounds__(THREADS) compact(const Wide *RESTRICT values, float *RESTRICT kept, int *length) {
    __shared__ float packed[THREADS * OWN * 4];
    __shared__ int start;
    Wide x[OWN];
    int own = 0, total;
    for (int i = 0; i < OWN; i++) x[i] = values[(blockIdx.x * OWN + i) * THREADS + threadIdx.x];
#pragma unroll
    for (int n = 0; n < 4 * OWN; n++) own += x[n / 4].at[n % 4] > 0;
    int place = sum_before<THREADS>(own, total);
    if (threadIdx.x == 0) start = atomicAdd(length, total);
#pragma unroll
    for (int n = 0; n < 4 * OWN; n++)
        if (x[n / 4].at[n % 4] > 0) packed[place++] = x[n / 4].at[n % 4];
    __syncthreads();
    for (int i = threadIdx.x; i < total; i += THREADS) kept[start + i] = packed[i];
}
