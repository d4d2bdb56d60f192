// A warp for each 32 x 32 matrix, and a lane for each row, which it gets through shared memory.

extern "C" __global__ void __launch_bounds__(THREADS)
substitute(const Wide *RESTRICT matrices, const float *RESTRICT sides, float *RESTRICT solutions) {
    __shared__ Wide staged[THREADS / 32][32][9];
    const int thread = blockIdx.x * THREADS + threadIdx.x, lane = threadIdx.x % 32;
    auto &rows = staged[threadIdx.x / 32];
#pragma unroll
    for (int i = 0; i < 8; i++) rows[4 * i + lane / 8][lane % 8] = matrices[thread / 32 * 256 + 32 * i + lane];
    float rest = sides[thread];
    __syncwarp();
    const float inverse = 1 / ((float *)rows[lane])[lane];
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const Wide own = rows[lane][i];
#pragma unroll
        for (int k = 4 * i; k < 4 * i + 4; k++) {
            const float found = __shfl_sync(ALL_LANES, rest * inverse, k);
            if (lane > k) rest -= own.at[k % 4] * found;
        }
    }
    solutions[thread] = rest * inverse;
}
