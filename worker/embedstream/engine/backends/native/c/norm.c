// Layer normalization, in place.
#include <math.h>

#include "kernels.h"
#include "simd.h"

enum { CHAINS = 4 };  // of sums, or every addition would wait for the one before

// A row's padding must be zeros, and stays so, since its gain and bias are.
void normalize(const Norm *norm, float *x, int rows, int stride) {
    int whole = norm->width / (CHAINS * LANES) * (CHAINS * LANES);
    for (int row = 0; row < rows; row++, x += stride) {
        Floats sums[CHAINS] = {0}, squares[CHAINS] = {0};
        for (int i = 0; i < stride; i += CHAINS * LANES)
            UNROLLED for (int v = 0; v < CHAINS; v++) sums[v] += load(x + i + v * LANES);
        float mean = sum_of(sums[0] + sums[1] + (sums[2] + sums[3])) / norm->width;

        for (int i = 0; i < whole; i += CHAINS * LANES) {
            UNROLLED for (int v = 0; v < CHAINS; v++) {
                Floats centred = load(x + i + v * LANES) - mean;
                squares[v] = multiply_add(centred, centred, squares[v]);
            }
        }
        float square = sum_of(squares[0] + squares[1] + (squares[2] + squares[3]));
        for (int i = whole; i < norm->width; i++) square += (x[i] - mean) * (x[i] - mean);

        // If the squares overflow, a factor of 0 would turn the row into the bias: a plausible, wrong result.
        float factor = isfinite(square) ? 1 / sqrtf(square / norm->width + norm->epsilon) : NAN;
        for (int i = 0; i < stride; i += LANES)
            store(x + i, multiply_add((load(x + i) - mean) * factor, load(norm->gain + i), load(norm->bias + i)));
    }
}
