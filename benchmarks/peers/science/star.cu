// A star of radius R. Each thread marches along z with its own column in registers. The other
// neighbours come from the first-level cache, or if STAGED from a plane in shared memory.
// A plane problem has NY = 1.

constexpr int SIDE = (R + WIDE - 1) / WIDE;  // vectors of halo to the left and to the right
constexpr int COLUMNS = NX / WIDE, RY = NY > 1 ? R : 0;

__device__ Wide fetch(const Wide *RESTRICT a, int z, int y, int x) {
    if (PERIODIC) z = unsigned(z + NZ) % NZ, x = unsigned(x + COLUMNS) % COLUMNS;
    const bool is_inside = unsigned(z) < NZ && unsigned(y) < NY && unsigned(x) < COLUMNS;
    return is_inside ? a[(z * NY + y) * COLUMNS + x] : Wide{};
}

extern "C" __global__ void __launch_bounds__(BX * BY) star(const Wide *RESTRICT a, Wide *RESTRICT out) {
    constexpr Real derivative[] = DERIVATIVE;
    __shared__ Wide planes[2][STAGED ? BY + 2 * RY : 1][STAGED ? BX + 2 * SIDE : 1];
    const int tx = threadIdx.x, ty = threadIdx.y;
    const int x = blockIdx.x * BX + tx, y = blockIdx.y * BY + ty, first = blockIdx.z * DEPTH;
    Wide column[2 * R + 1];
#pragma unroll
    for (int d = 1; d <= 2 * R; d++) column[d] = fetch(a, first + d - R - 1, y, x);
#pragma unroll(R == 1 ? DEPTH : 2)
    for (int step = 0; step < DEPTH; step++) {
        const int z = first + step;
#pragma unroll
        for (int d = 0; d < 2 * R; d++) column[d] = column[d + 1];
        column[2 * R] = fetch(a, z + R, y, x);
        auto &plane = planes[step % 2];
        if constexpr (STAGED) {
            const int down = ty < RY ? -RY : BY - RY, across = tx < SIDE ? -SIDE : BX - SIDE;
            if (ty < 2 * RY) plane[RY + ty + down][SIDE + tx] = fetch(a, z, y + down, x);
            if (tx < 2 * SIDE) plane[RY + ty][SIDE + tx + across] = fetch(a, z, y, x + across);
            plane[RY + ty][SIDE + tx] = column[R];
            __syncthreads();
        }
        auto near = [&](int dy, int dx) {
            if constexpr (STAGED) return plane[RY + ty + dy][SIDE + tx + dx];
            else return fetch(a, z, y + dy, x + dx);
        };
        Wide row[2 * SIDE + 1], total, result;
#pragma unroll
        for (int d = -SIDE; d <= SIDE; d++) row[SIDE + d] = d ? near(0, d) : column[R];
#pragma unroll
        for (int i = 0; i < WIDE; i++) total.at[i] = Real((RY ? 3 : 2) * derivative[0]) * column[R].at[i];
#pragma unroll
        for (int d = 1; d <= R; d++) {
            const Wide above = RY ? near(-d, 0) : Wide{}, below = RY ? near(d, 0) : Wide{};
#pragma unroll
            for (int i = 0; i < WIDE; i++) {
                const int left = SIDE * WIDE + i - d, right = SIDE * WIDE + i + d;
                Real around = column[R - d].at[i] + column[R + d].at[i];
                around += row[left / WIDE].at[left % WIDE] + row[right / WIDE].at[right % WIDE];
                if (RY) around += above.at[i] + below.at[i];
                total.at[i] += derivative[d] * around;
            }
        }
#pragma unroll
        for (int i = 0; i < WIDE; i++) result.at[i] = column[R].at[i] + Real(RATE) * total.at[i];
        out[(z * NY + y) * COLUMNS + x] = result;
    }
}
