// y = finish(x * weights + bias), for up to MOST_ROWS rows, from the operands that rounding.c packed.
//
// One run of one panel of weights stays in the nearest cache while all rows pass by, and so do the panel's
// totals. The bias, the activation and the residual are applied to the totals while they are there.
#include "tile.h"

// x * Phi(x), as max(x, 0) - |x| * Phi(-|x|). By formula 7.1.28 of Abramowitz and Stegun, Phi(-a) is a
// polynomial to the power of -16, within 2e-7. The coefficients have its factors 1/2 and 1/sqrt(2) in them.
INLINE Floats gelu(Floats x) {
    static const float coefficients[] = {5.621299664e-6f, 5.105520901e-5f, 3.968613701e-5f, 3.422739239e-3f,
                                         2.207699846e-2f, 5.207516304e-2f, 1.044273782f};
    Floats size = magnitude(x), root = splat(coefficients[0]);
    UNROLLED for (int i = 1; i < 7; i++) root = multiply_add(root, size, splat(coefficients[i]));
    UNROLLED for (int i = 0; i < 4; i++) root *= root;
    return maximum(splat(0), x) - size / root;
}

// x / 2 * (1 + tanh(z)) is x / (1 + e^(-2z)), where z = sqrt(2 / pi) * (x + 0.044715 x^3).
INLINE Floats gelu_tanh(Floats x) {
    Floats exponent = x * multiply_add(x * x, splat(0.1029432396f), splat(2.302208198f));
    return x / (1 + power_of_two(-maximum(splat(-127), exponent)));
}

// Adds one run of one tile of rows to its totals, [TILE_ROWS][PANEL].
INLINE void add_run(Arithmetic arithmetic, const TileHeader *inputs, const RunHeader *weights, int words,
                    float *totals) {
    Tile tile = {0};
    if (arithmetic == INT8 && INT8_OFFSET != 0) FOR_EACH_SUM(row, v) tile.int8[row][v] = (Sums8)load(weights->first_sums + v * LANES);

    const int32_t *x = (const int32_t *)(inputs + 1), *w = (const int32_t *)(weights + 1);
    const int32_t *end = w + words * PANEL;
    do {
        UNROLLED for (int i = 0; i < LINE_WORDS; i++) step(&tile, arithmetic, x + i, LINE_WORDS, w + i * PANEL);
        x += TILE_ROWS * LINE_WORDS;
        w += LINE_WORDS * PANEL;
    } while (w < end);

    FOR_EACH_SUM(row, v) {
        float *total = totals + row * PANEL + v * LANES;
        if (arithmetic == FLOAT32) {
            store(total, load(total) + tile.float32[row][v]);
        } else {
            Ints sum = arithmetic == INT8 ? widen8(tile.int8[row][v]) : tile.int16[row][v];
            Floats scaled = __builtin_convertvector(sum, Floats) * load(weights->scales + v * LANES);
            store(total, multiply_add(scaled, splat(inputs->scales[row]), load(total)));
        }
    }
}

// The same for all tiles. The weights are too many for any cache, so each tile asks for a share of the next.
INLINE void add_runs(Arithmetic arithmetic, const char *inputs, const char *weights, int words, int tiles,
                     float *totals) {
    uintptr_t ahead = (uintptr_t)weights + run_size(words), share = round_up(run_size(words), 64 * tiles) / tiles;
    for (; tiles; tiles--, inputs += tile_size(words), totals += TILE_ROWS * PANEL) {
        for (uintptr_t end = ahead + share; ahead < end; ahead += 64) __builtin_prefetch((void *)ahead);
        add_run(arithmetic, (const TileHeader *)inputs, (const RunHeader *)weights, words, totals);
    }
}

// Each case is compiled by itself. In a function of their own, they have all registers to themselves.
__attribute__((noinline)) static void add_runs_as(Arithmetic arithmetic, const char *inputs, const char *weights,
                                                  int words, int tiles, float *totals) {
    if (arithmetic == FLOAT32) add_runs(FLOAT32, inputs, weights, words, tiles, totals);
    if (arithmetic == INT16) add_runs(INT16, inputs, weights, words, tiles, totals);
    if (arithmetic == INT8) add_runs(INT8, inputs, weights, words, tiles, totals);
}

INLINE void finish_panel(Finish finish, const float *totals, int rows, float *y, size_t stride) {
    for (int row = 0; row < rows; row++, totals += PANEL, y += stride) {
        UNROLLED for (int i = 0; i < PANEL; i += LANES) {
            Floats total = load(totals + i);
            if (finish == STORE) store(y + i, total);
            if (finish == ADD_TO_OUTPUT) store(y + i, total + load(y + i));
            if (finish == GELU) store(y + i, gelu(total));
            if (finish == GELU_TANH) store(y + i, gelu_tanh(total));
            // A total that overflowed may be -infinity where the true one is positive. That must not become 0.
            if (finish == RELU) store(y + i, multiply_add(total, splat(0), maximum(splat(0), total)));
        }
    }
}

void multiply(const Linear *linear, const void *packed, int rows, Finish finish, Matrix y) {
    _Alignas(64) float totals[MOST_ROWS * PANEL];
    int tiles = round_up(rows, TILE_ROWS) / TILE_ROWS;
    int all_words = linear->inputs / linear->arithmetic, run_words = linear->run / linear->arithmetic;
    const char *weights = linear->weights;
    for (int output = 0; output < linear->outputs; output += PANEL) {
        for (int row = 0; row < tiles * TILE_ROWS; row++) memcpy(totals + row * PANEL, linear->bias + output, PANEL * 4);

        const char *inputs = packed;
        for (int first = 0; first < all_words; first += run_words) {
            int words = lesser(run_words, all_words - first);
            add_runs_as(linear->arithmetic, inputs, weights, words, tiles, totals);
            inputs += tiles * tile_size(words);
            weights += run_size(words);
        }
        switch (finish) {
            case STORE: finish_panel(STORE, totals, rows, at(y, 0, output), y.row_stride); break;
            case ADD_TO_OUTPUT: finish_panel(ADD_TO_OUTPUT, totals, rows, at(y, 0, output), y.row_stride); break;
            case GELU: finish_panel(GELU, totals, rows, at(y, 0, output), y.row_stride); break;
            case GELU_TANH: finish_panel(GELU_TANH, totals, rows, at(y, 0, output), y.row_stride); break;
            case RELU: finish_panel(RELU, totals, rows, at(y, 0, output), y.row_stride); break;
        }
    }
}
