// D2Q9 on records of 9 floats, which enter and leave through shared memory in wide accesses.

extern "C" __global__ void __launch_bounds__(BX * BY) lattice(const Wide *RESTRICT before, Wide *RESTRICT after) {
    constexpr int down[] = {0, 0, 1, 0, -1, 1, 1, -1, -1}, across[] = {0, 1, 0, -1, 0, 1, -1, -1, 1};
    constexpr int COLUMNS = NX * 9 / 4, OWN = BX * 9 / 4, WIDTH = OWN + 6;
    __shared__ Wide halo[BY + 2][WIDTH], results[BY][OWN];
    const int thread = threadIdx.y * BX + threadIdx.x, top = blockIdx.y * BY, left = blockIdx.x * OWN;
#pragma unroll
    for (int start = 0; start < (BY + 2) * WIDTH; start += BX * BY) {
        const int i = start + thread, y = top + i / WIDTH - 1, x = left + i % WIDTH - 3;
        const bool is_inside = unsigned(y) < NY && unsigned(x) < COLUMNS;
        if (i < (BY + 2) * WIDTH) halo[i / WIDTH][i % WIDTH] = is_inside ? before[y * COLUMNS + x] : Wide{};
    }
    __syncthreads();
    float f[9], density = 0, u = 0, v = 0;
#pragma unroll
    for (int k = 0; k < 9; k++) {
        f[k] = ((float *)halo[threadIdx.y + 1 - down[k]])[12 + (int(threadIdx.x) - across[k]) * 9 + k];
        density += f[k];
        if (down[k]) u += down[k] * f[k];
        if (across[k]) v += across[k] * f[k];
    }
    const float inverse = 1 / density;
    u *= inverse, v *= inverse;
#pragma unroll
    for (int k = 0; k < 9; k++) {
        const float along = down[k] * u + across[k] * v, weight = k == 0 ? 4.f / 9 : k < 5 ? 1.f / 9 : 1.f / 36;
        const float balance = weight * density * (1 + 3 * along + 4.5f * along * along - 1.5f * (u * u + v * v));
        ((float *)results)[thread * 9 + k] = f[k] + float(RELAXATION) * (balance - f[k]);
    }
    __syncthreads();
    for (int i = thread; i < BY * OWN; i += BX * BY)
        after[(top + i / OWN) * COLUMNS + left + i % OWN] = results[i / OWN][i % OWN];
}
