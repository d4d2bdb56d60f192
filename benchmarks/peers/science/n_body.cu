// Each thread keeps OWN bodies, and meets the others through shared memory. To fill the card,
// the block's PARTS rows of threads share those out.

struct Particle {
    Real pos[3], vel[3], mass;
};
struct alignas(16) Source {
    Real x, y, z, mass;
};

extern "C" __global__ void __launch_bounds__(BX * PARTS) n_body(const Particle *RESTRICT before, Particle *RESTRICT after) {
    __shared__ Source sources[PARTS][BX];
    __shared__ Real pulls[PARTS][OWN][3][BX];
    const int tx = threadIdx.x, part = threadIdx.y, first = blockIdx.x * BX * OWN + tx;
    Real pos[OWN][3], pull[OWN][3] = {};
    for (int i = 0; i < OWN; i++)
        for (int d = 0; d < 3; d++) pos[i][d] = before[first + i * BX].pos[d];
    for (int start = 0; start < COUNT; start += BX * PARTS) {
        const Particle &p = before[start + part * BX + tx];
        const Source next = {p.pos[0], p.pos[1], p.pos[2], p.mass};
        __syncthreads();
        sources[part][tx] = next;
        __syncthreads();
#pragma unroll 16
        for (int j = 0; j < BX; j++) {
            const Source s = sources[part][j];
#pragma unroll
            for (int i = 0; i < OWN; i++) {
                const Real x = s.x - pos[i][0], y = s.y - pos[i][1], z = s.z - pos[i][2];
                const Real nearness = rsqrt(fma(x, x, fma(y, y, fma(z, z, Real(SOFTENING)))));
                const Real weight = s.mass * nearness * (nearness * nearness);
                pull[i][0] += x * weight, pull[i][1] += y * weight, pull[i][2] += z * weight;
            }
        }
    }
    for (int i = 0; i < OWN; i++)
        for (int d = 0; d < 3; d++) pulls[part][i][d][tx] = pull[i][d];
    __syncthreads();
    for (int i = part; i < OWN; i += PARTS) {
        Particle p = before[first + i * BX];
        for (int d = 0; d < 3; d++) {
            Real total = 0;
            for (int each = 0; each < PARTS; each++) total += pulls[each][i][d][tx];
            p.vel[d] += total * Real(TIME_STEP);
            p.pos[d] += p.vel[d] * Real(TIME_STEP);
        }
        after[first + i * BX] = p;
    }
}
