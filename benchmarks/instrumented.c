// The native encoder with a clock around each kernel, and the rate that no product can pass.
#include <time.h>

enum { PRODUCTS, ACTIVATED_PRODUCTS, ATTENTION, ROUNDING, NORMS, KERNELS };
double seconds_in[KERNELS];  // for one thread at a time

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

#define TIMED(kernel, call)                    \
    do {                                       \
        double started = now();                \
        call;                                  \
        seconds_in[kernel] += now() - started; \
    } while (0)

#include "encoder.c"

// The instructions of a tile's step, with no load or store among them.
INLINE double rate_of(Arithmetic arithmetic, long steps) {
    Tile tile = {0};
    Ints x = (Ints)splat(1.1f), w = (Ints)splat(1e-9f);
    PIN(w);
    double started = now();
    for (long i = 0; i < steps; i++) {
        FOR_EACH_SUM(row, v) {
            PIN(x);  // or one multiplication would serve all sums
            accumulate(&tile, arithmetic, row, v, x, w);
        }
    }
    return 2.0 * steps * TILE_ROWS * PANEL * arithmetic / (now() - started);
}

// Multiplications and additions a second.
double peak_rate(Arithmetic arithmetic, long steps) {
    if (arithmetic == FLOAT32) return rate_of(FLOAT32, steps);
    return arithmetic == INT16 ? rate_of(INT16, steps) : rate_of(INT8, steps);
}
