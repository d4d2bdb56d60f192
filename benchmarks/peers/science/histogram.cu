// Each block strides over the values, and counts in bins of its own in shared memory.

extern "C" __global__ void __launch_bounds__(THREADS) histogram(const int4 *RESTRICT values, int *bins) {
    __shared__ int counts[BINS];
    for (int i = threadIdx.x; i < BINS; i += THREADS) counts[i] = 0;
    __syncthreads();
    for (int start = blockIdx.x * THREADS * 4; start < COUNT / 4; start += gridDim.x * THREADS * 4) {
        int4 loaded[4];
        for (int i = 0; i < 4; i++) loaded[i] = values[start + i * THREADS + threadIdx.x];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int four[] = {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
            for (const int bin : four)
                if (unsigned(bin) < BINS) atomicAdd(counts + bin, 1);
        }
    }
    __syncthreads();
    for (int i = threadIdx.x; i < BINS; i += THREADS) atomicAdd(bins + i, counts[i]);
}
