#include <stdatomic.h>
#include <string.h>

#ifdef __GNUC__
#pragma GCC diagnostic ignored "-Woverlength-strings"
#endif

/* The part of the driver's interface that is used, as it has been since CUDA 12.0. */

typedef struct {
    int id, padding, value[16];
} tile_attribute;

typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    void *stream;
    tile_attribute *attributes;
    unsigned attribute_count;
} tile_config;

int cuCtxGetDevice(int *);
int cuDeviceGetAttribute(int *, int, int);
int cuThreadExchangeStreamCaptureMode(int *);
int cuLibraryLoadData(void **, const void *, int *, void **, unsigned, int *, void **, unsigned);
int cuLibraryUnload(void *);
int cuLibraryGetKernel(void **, void *, const char *);
int cuKernelGetFunction(void **, void *);
int cuKernelSetAttribute(int, int, void *, int);
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *, void *, int, size_t);
int cuOccupancyMaxActiveClusters(int *, void *, const tile_config *);
int cuTensorMapEncodeTiled(void *, int, uint32_t, void *, const uint64_t *, const uint64_t *,
                           const uint32_t *, const uint32_t *, int, int, int, int);
int cuLaunchKernelEx(const tile_config *, void *, void **, void **);

enum {
    TILE_PROCESSORS = 16, TILE_MAJOR = 75, TILE_MINOR = 76, TILE_MOST_SHARED = 97, /* of a device */
    TILE_DYNAMIC_SHARED = 8, TILE_EARLY_START = 6, TILE_RELAXED_CAPTURE = 2,
    TILE_INVALID_DEVICE = 101
};

#define TILE_DEVICES 64
#define TILE_TRY(call) do { int tile_status = (call); if (tile_status) return tile_status; } while (0)

/* The words of a launch are its grid, an unused one, and then its arguments. */
typedef struct {
    const char *ptx, *entry;
    int arch, is_for_one_arch, threads, shared_bytes, starts_early, blocks_in_cluster;
    bool (*holds)(const int64_t *words);
    void (*grid)(const int64_t *words, int64_t resident, int64_t *launched);
    int (*start)(const int64_t *words, const tile_config *config, void *function);
    _Atomic(void *) kernel;
    atomic_int resident[TILE_DEVICES]; /* the blocks that each holds at once; 0 until it is set up */
} tile_variant;

static inline int64_t tile_bits(const void *value, size_t size, int is_signed) {
    uint64_t bits = 0, sign = (uint64_t)(is_signed != 0) << (8 * size - 1);
    memcpy(&bits, value, size);
    return (int64_t)((bits ^ sign) - sign);
}

static inline void tile_put(void *slot, int64_t word, size_t size) { memcpy(slot, &word, size); }

/* Fills an array's words: its address, extents, and strides in bytes. The limit is past any GPU's
 * memory, and keeps the arithmetic on them from overflowing. */
static inline bool tile_array(int64_t *words, const void *address, const int64_t *shape,
                              const int64_t *strides, int rank, int64_t itemsize, int alignment) {
    const int64_t limit = INT64_C(1) << 56;
    int64_t count = 1;
    bool is_empty = false;
    if (rank && !shape) return false;
    for (int axis = rank - 1; axis >= 0; axis--) {
        int64_t extent = shape[axis], length = extent ? extent : 1;
        int64_t stride = strides ? strides[axis] : count;
        if (extent < 0 || length > limit / count) return false;
        int64_t longest = limit / itemsize / length;
        if (stride > longest || stride < -longest) return false;
        words[1 + axis] = extent;
        words[1 + rank + axis] = stride * itemsize;
        count *= length;
        is_empty |= !extent;
    }
    words[0] = is_empty ? 0 : (int64_t)(uintptr_t)address;
    return is_empty || (words[0] > 0 && words[0] < 4 * limit && words[0] % alignment == 0);
}

/* Threads that race here do the same work, and all but one throw their result away. */
static int tile_set_up(tile_variant *variant, int device) {
    void *library, *kernel = variant->kernel, *function, *none = NULL;
    int count, each = variant->blocks_in_cluster;
    if (!kernel) {
        TILE_TRY(cuLibraryLoadData(&library, variant->ptx, NULL, NULL, 0, NULL, NULL, 0));
        int status = cuLibraryGetKernel(&kernel, library, variant->entry);
        if (status || !atomic_compare_exchange_strong(&variant->kernel, &none, kernel))
            cuLibraryUnload(library);
        TILE_TRY(status);
        kernel = variant->kernel;
    }
    TILE_TRY(cuKernelSetAttribute(TILE_DYNAMIC_SHARED, variant->shared_bytes, kernel, device));
    TILE_TRY(cuKernelGetFunction(&function, kernel));
    if (each > 1) {
        tile_config cluster = {
            .grid = {(unsigned)each, 1, 1}, .block = {(unsigned)variant->threads, 1, 1},
            .shared_bytes = (unsigned)variant->shared_bytes,
        };
        TILE_TRY(cuOccupancyMaxActiveClusters(&count, function, &cluster));
    } else {
        TILE_TRY(cuOccupancyMaxActiveBlocksPerMultiprocessor(&count, function, variant->threads,
                                                             (size_t)variant->shared_bytes));
        TILE_TRY(cuDeviceGetAttribute(&each, TILE_PROCESSORS, device));
    }
    variant->resident[device] = (count ? count : 1) * each;
    return 0;
}

static int tile_run(tile_variant *variant, int device, int64_t *words, void *stream) {
    void *function;
    int64_t grid[3];
    if (!variant->resident[device]) {
        int mode = TILE_RELAXED_CAPTURE; /* or loading could spoil a graph that is being captured */
        TILE_TRY(cuThreadExchangeStreamCaptureMode(&mode));
        int status = tile_set_up(variant, device);
        cuThreadExchangeStreamCaptureMode(&mode);
        TILE_TRY(status);
    }
    TILE_TRY(cuKernelGetFunction(&function, variant->kernel));
    variant->grid(words, variant->resident[device], grid);
    tile_attribute early = {.id = TILE_EARLY_START, .value = {1}};
    tile_config config = {
        {(unsigned)grid[0], (unsigned)grid[1], (unsigned)grid[2]},
        {(unsigned)variant->threads, 1, 1}, (unsigned)variant->shared_bytes,
        stream, &early, (unsigned)variant->starts_early,
    };
    return variant->start(words, &config, function);
}

static int tile_launch(tile_variant *variants, int count, int64_t *words, void *stream) {
    int64_t blocks = 1;
    for (int axis = 0; axis < 3; axis++)
        if (words[axis] < 0) return TILE_BAD_GRID;
    if (!words[0] || !words[1] || !words[2]) return 0;
    for (int axis = 0; axis < 3; axis++)
        if (words[axis] > INT32_MAX || (blocks *= words[axis]) > INT32_MAX) return TILE_BAD_GRID;

    int device, major, minor, most_shared;
    TILE_TRY(cuCtxGetDevice(&device));
    if (device < 0 || device >= TILE_DEVICES) return TILE_INVALID_DEVICE;
    TILE_TRY(cuDeviceGetAttribute(&major, TILE_MAJOR, device));
    TILE_TRY(cuDeviceGetAttribute(&minor, TILE_MINOR, device));
    TILE_TRY(cuDeviceGetAttribute(&most_shared, TILE_MOST_SHARED, device));
    int arch = 10 * major + minor;
    for (tile_variant *variant = variants; variant < variants + count; variant++) {
        bool runs = variant->is_for_one_arch ? variant->arch == arch : variant->arch <= arch;
        if (!runs || variant->shared_bytes > most_shared || !variant->holds(words)) continue;
        return tile_run(variant, device, words, stream);
    }
    return TILE_NO_PROGRAM;
}
