// LANES threads share a row.

extern "C" __global__ void sparse_product(const int *RESTRICT starts, const int *RESTRICT columns,
                                          const float *RESTRICT values, const float *RESTRICT x, float *RESTRICT out) {
    const int row = (blockIdx.x * blockDim.x + threadIdx.x) / LANES, lane = threadIdx.x % LANES;
    float total = 0;
    for (int i = starts[row] + lane, stop = starts[row + 1]; i < stop; i += LANES) total += values[i] * x[columns[i]];
    total = warp_sum(total, LANES);
    if (lane == 0) out[row] = total;
}
