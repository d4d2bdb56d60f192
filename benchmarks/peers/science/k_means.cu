// The centres lie in shared memory, and each thread keeps OWN points in registers.

extern "C" __global__ void __launch_bounds__(THREADS)
k_means(const float *RESTRICT points, const float *RESTRICT centres, int *RESTRICT labels) {
    constexpr int VECTORS = (D + 3) / 4;
    __shared__ Wide table[K][VECTORS];
    for (int i = threadIdx.x; i < K * D; i += THREADS) ((float *)table[i / D])[i % D] = centres[i];
    const int first = blockIdx.x * THREADS * OWN + threadIdx.x;
    Wide point[OWN][VECTORS];
    float least[OWN];
    int label[OWN] = {};
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        const float *row = points + (first + i * THREADS) * D;
        least[i] = 3e38f;
        if constexpr (D % 4 == 0)
            for (int v = 0; v < VECTORS; v++) point[i][v] = ((const Wide *)row)[v];
        else
            for (int d = 0; d < D; d++) point[i][d / 4].at[d % 4] = row[d];
    }
    __syncthreads();
#pragma unroll(D < 8 ? 16 : 2)
    for (int k = 0; k < K; k++) {
        float distance[OWN] = {};
#pragma unroll
        for (int v = 0; v < VECTORS; v++) {
            const Wide centre = table[k][v];
#pragma unroll
            for (int n = 0; n < 4 * OWN; n++) {
                const int d = n / OWN, i = n % OWN;
                if (4 * v + d >= D) continue;
                const float apart = point[i][v].at[d] - centre.at[d];
                distance[i] += apart * apart;
            }
        }
#pragma unroll
        for (int i = 0; i < OWN; i++)
            if (distance[i] < least[i]) least[i] = distance[i], label[i] = k;
    }
    for (int i = 0; i < OWN; i++) labels[first + i * THREADS] = label[i];
}
