// A K x K filter from a tile in shared memory. Each thread keeps the weights, and ROWS x 4 sums.

extern "C" __global__ void __launch_bounds__(BX * BY)
filter(const Wide *RESTRICT a, const float *RESTRICT weights, Wide *RESTRICT out) {
    constexpr int HEIGHT = BY * ROWS + K - 1, WIDTH = BX + 2, COLUMNS = NX / 4;
    __shared__ Wide halo[HEIGHT][WIDTH];
    const int top = blockIdx.y * BY * ROWS, left = blockIdx.x * BX;
#pragma unroll
    for (int start = 0; start < HEIGHT * WIDTH; start += BX * BY) {
        const int i = start + threadIdx.y * BX + threadIdx.x;
        const int y = top + i / WIDTH - K / 2, x = left + i % WIDTH - 1;
        const bool is_inside = unsigned(y) < NY && unsigned(x) < COLUMNS;
        if (i < HEIGHT * WIDTH) halo[i / WIDTH][i % WIDTH] = is_inside ? a[y * COLUMNS + x] : Wide{};
    }
    float w[K * K];
#pragma unroll
    for (int i = 0; i < K * K; i++) w[i] = weights[i];
    __syncthreads();
    Wide sums[ROWS] = {};
#pragma unroll
    for (int y = 0; y < ROWS + K - 1; y++) {
        const Wide *start = &halo[threadIdx.y * ROWS + y][threadIdx.x];
        const Wide row[] = {start[0], start[1], start[2]};
#pragma unroll
        for (int r = 0; r < ROWS; r++)
#pragma unroll
            for (int n = 0; n < 4 * K; n++) {
                const int p = y - r, q = n / 4, x = 4 + n % 4 + q - K / 2;
                if (p >= 0 && p < K) sums[r].at[n % 4] += w[p * K + q] * row[x / 4].at[x % 4];
            }
    }
#pragma unroll
    for (int r = 0; r < ROWS; r++) out[(top + threadIdx.y * ROWS + r) * COLUMNS + left + threadIdx.x] = sums[r];
}
