// As a float32 GEMM: 256 threads with OWN x OWN results each, and two buffers in shared memory.

extern "C" __global__ void __launch_bounds__(256, 2)
min_plus(const Wide *RESTRICT a, const Wide *RESTRICT b, Wide *RESTRICT c) {
    constexpr int SIDE = 16 * OWN, DEPTH = 1024 / SIDE, COLUMNS = N / 4, GROUPS = OWN / 4;
    __shared__ Wide lefts[2][DEPTH][SIDE / 4 + 1], rights[2][DEPTH][SIDE / 4];
    const int t = threadIdx.x, tx = t % 16, ty = t / 16;
    const int a_row = t / (DEPTH / 4), a_column = t % (DEPTH / 4), b_row = t / (SIDE / 4), b_column = t % (SIDE / 4);
    a += (blockIdx.y * SIDE + a_row) * COLUMNS + a_column;
    b += b_row * COLUMNS + blockIdx.x * SIDE / 4 + b_column;
    Wide best[OWN][GROUPS], next_a = *a, next_b = *b;
#pragma unroll
    for (int n = 0; n < OWN * OWN; n++) best[n / OWN][n % OWN / 4].at[n % 4] = 3e38f;
    for (int trip = 0; trip < N / DEPTH; trip++) {
        auto &left = lefts[trip % 2];
        auto &right = rights[trip % 2];
        for (int i = 0; i < 4; i++) ((float *)left[4 * a_column + i])[a_row] = next_a.at[i];
        right[b_row][b_column] = next_b;
        __syncthreads();
        if (trip + 1 < N / DEPTH) next_a = *(a += DEPTH / 4), next_b = *(b += DEPTH * COLUMNS);
#pragma unroll
        for (int k = 0; k < DEPTH; k++) {
            Wide x[GROUPS], y[GROUPS];
#pragma unroll
            for (int g = 0; g < GROUPS; g++) x[g] = left[k][16 * g + ty], y[g] = right[k][16 * g + tx];
#pragma unroll
            for (int n = 0; n < OWN * OWN; n++) {
                const int i = n / OWN, j = n % OWN;
                float &result = best[i][j / 4].at[j % 4];
                result = fminf(result, x[i / 4].at[i % 4] + y[j / 4].at[j % 4]);
            }
        }
    }
#pragma unroll
    for (int n = 0; n < OWN * GROUPS; n++) {
        const int i = n / GROUPS, g = n % GROUPS, row = blockIdx.y * SIDE + i / 4 * 64 + 4 * ty + i % 4;
        c[row * COLUMNS + blockIdx.x * SIDE / 4 + 16 * g + tx] = best[i][g];
    }
}
