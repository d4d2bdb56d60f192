// A thread for each path. As in cuRAND, Philox's four words make four float or two double normals.

__device__ void philox(unsigned (&x)[4], unsigned key0, unsigned key1) {
#pragma unroll
    for (int round = 0; round < 10; round++, key0 += 0x9E3779B9, key1 += 0xBB67AE85) {
        const unsigned long long a = 0xD2511F53ull * x[0], c = 0xCD9E8D57ull * x[2];
        x[0] = (c >> 32) ^ x[1] ^ key0, x[1] = c, x[2] = (a >> 32) ^ x[3] ^ key1, x[3] = a;
    }
}

__device__ void normals(const unsigned (&x)[4], float (&out)[4]) {
    for (int i = 0; i < 4; i += 2) {
        const float radius = sqrtf(-2 * logf(x[i] * 0x1p-32f + 0x1p-33f));
        __sincosf(x[i + 1] * (6.2831853f * 0x1p-32f), out + i, out + i + 1);
        out[i] *= radius, out[i + 1] *= radius;
    }
}

__device__ void normals(const unsigned (&x)[4], double (&out)[2]) {
    const unsigned long long u = x[0] ^ (unsigned long long)x[1] << 21, v = x[2] ^ (unsigned long long)x[3] << 21;
    const double radius = sqrt(-2 * log(u * 0x1p-53 + 0x1p-54));
    sincospi(v * 0x1p-52, out, out + 1);
    out[0] *= radius, out[1] *= radius;
}

extern "C" __global__ void __launch_bounds__(THREADS) monte_carlo(Real *payoff, unsigned seed) {
    const Real drift = (INTEREST - VOLATILITY * VOLATILITY / 2) / STEPS, spread = Real(VOLATILITY) / sqrt(Real(STEPS));
    Real growth = 0, drawn[WIDE], total;
    for (unsigned step = 0; step < STEPS; step += WIDE) {
        unsigned words[] = {blockIdx.x * THREADS + threadIdx.x, 0, step, 0};
        philox(words, seed, 0);
        normals(words, drawn);
        for (int i = 0; i < WIDE; i++) growth += drift + spread * drawn[i];
    }
    sum_before<THREADS>(fmax(Real(SPOT) * exp(growth) - Real(STRIKE), Real(0)), total);
    if (threadIdx.x == 0) atomicAdd(payoff, total);
}
