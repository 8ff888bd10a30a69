// y = finish(x * weights + bias), from the operands that rounding.c packed.
//
// One run of one band of weights stays in the nearest cache while all rows pass by. So does that band of y,
// where the runs are added up, and it gets its activation before it leaves.
#include "tile.h"

// Bytes of weights that a tile asks for in each line of steps. Eight tiles fetch a panel of the next run.
enum { FETCHED = LINE_BYTES * PANEL / 8 };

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

// One run of one tile of rows: y = before + their product. Meanwhile it fetches what is at `ahead`.
INLINE void add_run(Arithmetic arithmetic, const TileHeader *inputs, const RunHeader *weights, int words,
                    uintptr_t ahead, Matrix before, Matrix y) {
    Tile tiles[TILES_ABREAST] = {0};
    if (arithmetic == INT8 && INT8_OFFSET != 0)
        FOR_EACH_TILE(t) FOR_EACH_SUM(row, v)
            tiles[t].int8[row][v] = (Sums8)load(weights->first_sums + t * PANEL + v * LANES);

    const int32_t *x = (const int32_t *)(inputs + 1), *w = (const int32_t *)(weights + 1);
    const int32_t *end = w + words * BAND;
    do {
        UNROLLED for (int i = 0; i < FETCHED; i += LINE_BYTES, ahead += LINE_BYTES)
            __builtin_prefetch((void *)ahead);
        FOR_EACH_OF(LINE_WORDS, i) step(tiles, arithmetic, x + i, w + i * BAND);
        x += TILE_ROWS * LINE_WORDS;
        w += LINE_WORDS * BAND;
    } while (w < end);

    Floats scales[TILES_ABREAST][TILE_VECTORS];
    FOR_EACH_TILE(t) FOR_EACH_VECTOR(v) scales[t][v] = load(weights->scales + t * PANEL + v * LANES);
    UNROLLED for (int row = 0; row < TILE_ROWS; row++) {
        Floats row_scale = splat(inputs->scales[row]);
        FOR_EACH_TILE(t) FOR_EACH_VECTOR(v) {
            Floats total = load(at(before, row, t * PANEL + v * LANES));
            Ints sum = arithmetic == INT8 ? widen8(tiles[t].int8[row][v]) : (Ints)tiles[t].int16[row][v];
            if (arithmetic == FLOAT32) total += tiles[t].float32[row][v];
            else total = multiply_add(__builtin_convertvector(sum, Floats) * scales[t][v], row_scale, total);
            store(at(y, row, t * PANEL + v * LANES), total);
        }
    }
}

// The same for all tiles, whose `before` are `stride` floats apart. The weights are too many for any cache,
// so the tiles share out the fetching of those that come next.
INLINE void add_runs_in(Arithmetic arithmetic, const char *inputs, const char *weights, int words, int tiles,
                        Matrix before, size_t stride, Matrix y) {
    uintptr_t ahead = (uintptr_t)weights + run_size(words);
    for (; tiles; tiles--, inputs += tile_size(words), before.values += stride, y = from(y, TILE_ROWS, 0)) {
        add_run(arithmetic, (const TileHeader *)inputs, (const RunHeader *)weights, words, ahead, before, y);
        ahead += words / LINE_WORDS * FETCHED;
    }
}

// Each case is compiled by itself. In a function of their own, they have all registers to themselves.
__attribute__((noinline)) static void add_runs(Arithmetic arithmetic, const char *inputs, const char *weights,
                                               int words, int tiles, Matrix before, size_t stride, Matrix y) {
    if (arithmetic == FLOAT32) add_runs_in(FLOAT32, inputs, weights, words, tiles, before, stride, y);
    if (arithmetic == INT16) add_runs_in(INT16, inputs, weights, words, tiles, before, stride, y);
    if (arithmetic == INT8) add_runs_in(INT8, inputs, weights, words, tiles, before, stride, y);
}

INLINE void finish_panel(Finish finish, const float *bias, int rows, float *y) {
    for (; rows; rows--, y += PANEL) {
        UNROLLED for (int i = 0; i < PANEL; i += LANES) {
            Floats total = load(y + i);
            if (finish == ADD_TO_OUTPUT) store(y + i, total + load(bias + i));
            if (finish == GELU) store(y + i, gelu(total));
            if (finish == GELU_TANH) store(y + i, gelu_tanh(total));
            // An overflow may give -infinity where the true total is positive. That must not become 0.
            if (finish == RELU) store(y + i, multiply_add(total, splat(0), maximum(splat(0), total)));
        }
    }
}

// It writes whole tiles of rows.
void multiply(const Linear *linear, const void *packed, int rows, Finish finish, Matrix y) {
    int tiles = round_up(rows, TILE_ROWS) / TILE_ROWS;
    int all_words = linear->inputs / linear->arithmetic, run_words = linear->run / linear->arithmetic;
    const char *weights = linear->weights;
    for (int output = 0; output < linear->outputs; output += BAND) {
        const char *inputs = packed;
        const float *bias = linear->bias + output;
        _Alignas(64) float bias_rows[TILE_ROWS * BAND];
        Matrix band = from(y, 0, output), biases = {bias_rows, TILE_ROWS * PANEL};
        FOR_EACH_TILE(t) FOR_EACH_SUM(row, v)
            store(at(biases, row, t * PANEL + v * LANES), load(bias + t * PANEL + v * LANES));
        for (int first = 0; first < all_words; first += run_words) {
            int words = lesser(run_words, all_words - first);
            if (first == 0 && finish != ADD_TO_OUTPUT)
                add_runs(linear->arithmetic, inputs, weights, words, tiles, biases, 0, band);
            else
                add_runs(linear->arithmetic, inputs, weights, words, tiles, band, TILE_ROWS * PANEL, band);
            inputs += tiles * tile_size(words);
            weights += run_size(words);
        }
        for (int column = 0; column < BAND; column += PANEL) {
            float *panel = at(band, 0, column);
            if (finish == ADD_TO_OUTPUT) finish_panel(ADD_TO_OUTPUT, bias + column, rows, panel);
            if (finish == GELU) finish_panel(GELU, bias + column, rows, panel);
            if (finish == GELU_TANH) finish_panel(GELU_TANH, bias + column, rows, panel);
            if (finish == RELU) finish_panel(RELU, bias + column, rows, panel);
        }
    }
}
