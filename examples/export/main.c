/* Multiplies two matrices with an exported kernel, checks the result, and times it.
 *
 *   python -m tile export examples/matmul.py:matmul build --name gemm \
 *       'float16[:,:]' 'float16[:,:]' 'float16[:,:]'
 *   cc -O2 -Ibuild examples/export/main.c build/gemm.c -lcuda -o build/gemm
 *   build/gemm 4096 4096 4096 100
 */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "gemm.h"

/* These are in cuda.h, for a program that has the toolkit. */
int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuCtxSynchronize(void);
int cuMemAlloc_v2(void **address, size_t size);
int cuMemcpyHtoD_v2(void *target, const void *source, size_t size);
int cuMemcpyDtoH_v2(void *target, const void *source, size_t size);

#define TRY(call) do { int status = (call); if (status) return fail(#call, status); } while (0)

static int fail(const char *call, int status) {
    fprintf(stderr, "%s gave %d\n", call, status);
    return 1;
}

/* A float16 that holds a whole number. */
static int whole(uint16_t half) {
    int exponent = half >> 10 & 31, size = exponent ? (1024 + (half & 1023)) << exponent % 15 >> 10 : 0;
    return half >> 15 ? -size : size;
}

/* Random values of -1, 0 and 1, whose products add up with no rounding. */
static int make_matrix(uint16_t **host, void **device, int64_t count) {
    static const uint16_t values[] = {0xBC00, 0, 0x3C00};
    if (!(*host = malloc(2 * (size_t)count))) return fail("malloc", 0);
    for (int64_t i = 0; i < count; i++) (*host)[i] = values[rand() % 3];
    TRY(cuMemAlloc_v2(device, 2 * (size_t)count));
    return cuMemcpyHtoD_v2(*device, *host, 2 * (size_t)count);
}

static double now(void) {
    struct timespec time;
    timespec_get(&time, TIME_UTC);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

int main(int count, char **arguments) {
    int64_t sizes[4] = {0}; /* M, N, K and the number of launches */
    for (int i = 0; i < 4 && count == 5; i++) sizes[i] = atoi(arguments[1 + i]);
    const int64_t m = sizes[0], n = sizes[1], k = sizes[2], launches = sizes[3];
    if (m < 1 || n < 1 || k < 1 || launches < 1) {
        fprintf(stderr, "usage: gemm M N K LAUNCHES\n");
        return 2;
    }

    void *context, *a, *b, *c;
    uint16_t *host_a, *host_b, *host_c;
    TRY(cuInit(0));
    TRY(cuDevicePrimaryCtxRetain(&context, 0));
    TRY(cuCtxSetCurrent(context));
    TRY(make_matrix(&host_a, &a, m * k));
    TRY(make_matrix(&host_b, &b, k * n));
    TRY(make_matrix(&host_c, &c, m * n));

    const int64_t a_shape[] = {m, k}, b_shape[] = {k, n}, c_shape[] = {m, n};
    const int64_t rows = (m + gemm_TM - 1) / gemm_TM, columns = (n + gemm_TN - 1) / gemm_TN;
    double start = 0;
    for (int64_t i = 0; i <= launches; i++) {
        TRY(gemm(NULL, rows, columns, 1, a, a_shape, NULL, b, b_shape, NULL, c, c_shape, NULL));
        if (i == 0) { /* the first loads the code */
            TRY(cuCtxSynchronize());
            start = now();
        }
    }
    TRY(cuCtxSynchronize());
    double seconds = (now() - start) / (double)launches;

    TRY(cuMemcpyDtoH_v2(host_c, c, 2 * (size_t)(m * n)));
    for (int64_t at = m * n - 1; at >= 0; at -= 1 + m * n / 4999) {
        int sum = 0;
        for (int64_t i = 0; i < k; i++)
            sum += whole(host_a[at / n * k + i]) * whole(host_b[i * n + at % n]);
        if (sum != whole(host_c[at])) return fail("the product", whole(host_c[at]));
    }
    printf("right, at %.1f TFLOP/s\n", 2e-12 * (double)m * (double)n * (double)k / seconds);
    free(host_a), free(host_b), free(host_c);
    return 0;
}
