// A thread for each point. A narrow block makes each warp a compact patch, whose points leave together.

extern "C" __global__ void mandelbrot(int *out) {
    const int column = blockIdx.x * BX + threadIdx.x, row = blockIdx.y * BY + threadIdx.y;
    const float real = column * (3.f / SIDE) - 2, imaginary = row * (3.f / SIDE) - 1.5f;
    float x = 0, y = 0, xx = 0, yy = 0;
    int count = 0;
#pragma unroll 8
    for (; count < STEPS && xx + yy <= 4; count++) {
        y = 2 * x * y + imaginary, x = xx - yy + real;
        xx = x * x, yy = y * y;
    }
    out[row * SIDE + column] = count;
}
