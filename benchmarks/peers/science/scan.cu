// The sum of each tile, a scan of those, and then the scan of each tile. A thread has OWN vectors.

extern "C" __global__ void __launch_bounds__(THREADS) sum_tiles(const Wide *RESTRICT values, float *RESTRICT totals) {
    float own = 0, total;
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        const Wide x = values[(blockIdx.x * OWN + i) * THREADS + threadIdx.x];
        own += x.at[0] + x.at[1] + x.at[2] + x.at[3];
    }
    sum_before<THREADS>(own, total);
    if (threadIdx.x == 0) totals[blockIdx.x] = total;
}

template <int COUNT, int VECTORS> __device__ void scan(const Wide *values, Wide *out, float start) {
    Wide x[VECTORS];
    float own = 0, total;
    for (int i = 0; i < VECTORS; i++) x[i] = values[threadIdx.x * VECTORS + i];
#pragma unroll
    for (int n = 0; n < 4 * VECTORS; n++) own = x[n / 4].at[n % 4] += own;
    start += sum_before<COUNT>(own, total);
#pragma unroll
    for (int n = 0; n < 4 * VECTORS; n++) x[n / 4].at[n % 4] += start;
    for (int i = 0; i < VECTORS; i++) out[threadIdx.x * VECTORS + i] = x[i];
}

extern "C" __global__ void __launch_bounds__(1024) scan_totals(Wide *totals) {
    scan<1024, (TILES + 4095) / 4096>(totals, totals, 0);
}

// The last tiles go first, since the cache may still hold them.
extern "C" __global__ void __launch_bounds__(THREADS)
scan_tiles(const Wide *RESTRICT values, const float *RESTRICT totals, Wide *RESTRICT out) {
    const int tile = TILES - 1 - blockIdx.x, first = tile * THREADS * OWN;
    scan<THREADS, OWN>(values + first, out + first, tile ? totals[tile - 1] : 0);
}
