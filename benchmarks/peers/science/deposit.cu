// LANES threads share a particle. With two, neighbouring cells are updated by one instruction.

extern "C" __global__ void deposit(const float *RESTRICT positions, const float *RESTRICT masses, float *density) {
    const int i = (blockIdx.x * blockDim.x + threadIdx.x) / LANES;
    int cell[3];
    float past[3];
    for (int d = 0; d < 3; d++) cell[d] = floorf(positions[3 * i + d]), past[d] = positions[3 * i + d] - cell[d];
    const float mass = masses[i];
#pragma unroll
    for (int start = 0; start < 8; start += LANES) {
        const int corner = start + threadIdx.x % LANES, p = corner / 4, q = corner / 2 % 2, r = corner % 2;
        const float share = (p ? past[0] : 1 - past[0]) * (q ? past[1] : 1 - past[1]) * (r ? past[2] : 1 - past[2]);
        atomicAdd(density + ((cell[0] + p) * SIDE + cell[1] + q) * SIDE + cell[2] + r, mass * share);
    }
}
