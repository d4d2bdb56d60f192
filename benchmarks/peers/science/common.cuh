// Comes before each kernel. The type `Real` and the sizes, which divide evenly, come before it.

#define ALL_LANES 0xffffffffu
#define RESTRICT __restrict__

// As many numbers as one access can move.
constexpr int WIDE = 16 / sizeof(Real);
struct alignas(16) Wide {
    Real at[WIDE];
};

template <typename T> __device__ T warp_sum(T x, int lanes = 32) {
    for (int step = lanes / 2; step; step /= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
    return x;
}

// The sum over all the threads before this one, and that over the whole block.
template <int THREADS, typename T> __device__ T sum_before(T own, T &total) {
    __shared__ T of_warps[THREADS / 32];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    T running = own;
    for (int step = 1; step < 32; step *= 2) {
        const T earlier = __shfl_up_sync(ALL_LANES, running, step);
        if (lane >= step) running += earlier;
    }
    if (lane == 31) of_warps[warp] = running;
    __syncthreads();
    T before = running - own;
    total = 0;
    for (int w = 0; w < THREADS / 32; w++) {
        if (w < warp) before += of_warps[w];
        total += of_warps[w];
    }
    return before;
}
