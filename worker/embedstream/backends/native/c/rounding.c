// Packs the two operands of a product, rounded to integers if its arithmetic is.
//
// Each run of a token's inputs, and of an output's weights, gets a scale of its own. It is chosen so that
// the run's Euclidean length, once rounded, is at most the square root of the largest sum. No dot product
// of two runs can then overflow, whatever the text (Cauchy and Schwarz), and nothing needs calibrating.
#include <math.h>

#include "tile.h"

// Rounding lengthens LONGEST_RUN values by at most 8, and half as many by under 5.7.
#define INT16_LENGTH 46300.f  // sqrt(2^31) is 46,340.9
#define INT8_LENGTH 175.f     // sqrt(2^15) is 181.0
// Smaller values have squares that a float cannot hold, so they must round to nearly nothing.
#define LEAST_SCALE 1e-19f

INLINE float larger(float a, float b) { return a > b ? a : b; }  // NaN if b is

// How large the values of a run are, lane by lane.
typedef struct {
    Floats squares, peaks;
} Extent;

INLINE void extend(Extent *extent, Floats x) {
    extent->squares = multiply_add(x, x, extent->squares);
    extent->peaks = maximum(extent->peaks, magnitude(x));
}

// Not finite if any value is not, so that all that is made from the run is not finite either.
INLINE float choose_scale(Arithmetic arithmetic, Extent extent) {
    if (arithmetic == FLOAT32) return 1;
    float total = sum_of(extent.squares);
    if (arithmetic == INT16) {
        // No value may pass 32,767. The longest lane's length stands in for the peak, and saves finding it:
        // it is never less, and is little more when one value is most of the run, which is when it matters.
        const float peak_weight = INT16_LENGTH / 32767 * (INT16_LENGTH / 32767);
        total = larger(maximum_of(extent.squares) * peak_weight, total);
        return larger(LEAST_SCALE, sqrtf(total) * (1 / INT16_LENGTH));
    }
    float for_peak = larger(maximum_of(extent.peaks) * (1.f / 127), LEAST_SCALE);
    if (INT8_SUM_BITS == 32) return larger(for_peak, total * 0);  // 8-bit values cannot fill 32 bits

    // A word's first two values go to one 16-bit sum, and its last two to another.
    static const float first_two[16] = {1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0};
    float first = sum_of(extent.squares * load(first_two));
    return larger(for_peak, sqrtf(larger(first, total - first)) * (1 / INT8_LENGTH));
}

// One vector of words, from 1, 2 or 4 of values. Both operands pass here, so their words are in one order.
INLINE Ints to_words(Arithmetic arithmetic, const Floats *values, float factor) {
    if (arithmetic == FLOAT32) return (Ints)values[0];
    Ints halves = narrow16(nearest(values[0] * factor), nearest(values[1] * factor));
    if (arithmetic == INT16) return halves;
    return narrow8(halves, narrow16(nearest(values[2] * factor), nearest(values[3] * factor)));
}

// One run of one tile. Its rows go together, so that their sums need not wait for one another.
INLINE void pack_tile(Arithmetic arithmetic, Matrix x, const float *balance, int count, TileHeader *header) {
    Extent extents[TILE_ROWS] = {0};
    const float *panel = x.values;
    for (int i = 0; arithmetic != FLOAT32 && i < count; i += PANEL, panel += x.panel_stride)
        FOR_EACH_SUM(row, v)
            extend(extents + row, load(panel + row * PANEL + v * LANES) * load(balance + i + v * LANES));
    float factors[TILE_ROWS];
    FOR_EACH_OF(TILE_ROWS, row) {
        header->scales[row] = choose_scale(arithmetic, extents[row]);
        factors[row] = 1 / header->scales[row];
    }

    const uint32_t offsets = arithmetic == INT8 ? INT8_OFFSET * 0x01010101u : 0;  // to make bytes unsigned
    int32_t *line = (int32_t *)(header + 1);
    for (int first = 0; first < count; first += LINE_WORDS * arithmetic, line += TILE_ROWS * LINE_WORDS) {
        Matrix part = from(x, 0, first);
        UNROLLED for (int word = 0; word < LINE_WORDS; word += LANES) {
            Floats balances[INT8], values[INT8];
            FOR_EACH_OF(arithmetic, v) balances[v] = load(balance + first + word * arithmetic + v * LANES);
            FOR_EACH_OF(TILE_ROWS, row) {
                FOR_EACH_OF(arithmetic, v)
                    values[v] = load(at(part, row, word * arithmetic + v * LANES)) * balances[v];
                Unsigned words = (Unsigned)to_words(arithmetic, values, factors[row]) ^ offsets;
                store(line + row * LINE_WORDS + word, (Floats)words);
            }
        }
    }
}

INLINE char *pack_inputs_as(Arithmetic arithmetic, const Linear *linear, Matrix x, int rows, char *packed) {
    for (int first = 0; first < linear->inputs; first += linear->run) {
        int count = lesser(linear->run, linear->inputs - first);
        for (int row = 0; row < rows; row += TILE_ROWS, packed += tile_size(count / arithmetic))
            pack_tile(arithmetic, from(x, row, first), linear->balance + first, count, (TileHeader *)packed);
    }
    return packed;
}

// Enough for any arithmetic and run.
size_t packed_inputs_size(int rows, int inputs) {
    return (size_t)round_up(rows, TILE_ROWS) / TILE_ROWS * (inputs / LINE_WORDS) * tile_size(LINE_WORDS);
}

// It reads whole tiles of rows, and returns where any further runs would go.
void *pack_inputs(const Linear *linear, Matrix x, int rows, void *packed) {
    if (linear->arithmetic == FLOAT32) return pack_inputs_as(FLOAT32, linear, x, rows, packed);
    if (linear->arithmetic == INT16) return pack_inputs_as(INT16, linear, x, rows, packed);
    return pack_inputs_as(INT8, linear, x, rows, packed);
}

// With 16-bit sums, the sum of two neighbouring products is clipped. With an input of up to 255 it never
// is, if the two weights together are at most 128 once rounded.
static float scale_for_pairs(const float *weights, int count) {
    float peak = 0;
    for (int i = 0; i < count; i += 2) peak = larger(peak, fabsf(weights[i]) + fabsf(weights[i + 1]));
    return peak / 127;
}

// Sums wrap around, so the offset may overflow them on the way, as long as the end result fits.
static int32_t opposite_of_offset(const int8_t *weights, int count) {
    int first_two = 0, last_two = 0;
    for (int i = 0; i < count; i += 4) {
        first_two -= INT8_OFFSET * (weights[i] + weights[i + 1]);
        last_two -= INT8_OFFSET * (weights[i + 2] + weights[i + 3]);
    }
    if (INT8_SUM_BITS == 32) return first_two + last_two;
    return (int32_t)((uint32_t)last_two << 16 | (uint16_t)first_two);
}

INLINE void pack_column(Arithmetic arithmetic, const Floats *weights, int count, RunHeader *header,
                        int column) {
    Extent extent = {0};
    for (int v = 0; v < count / LANES; v++) extend(&extent, weights[v]);
    float scale = choose_scale(arithmetic, extent);
    if (arithmetic == INT8 && INT8_SUM_BITS == 16)
        scale = larger(scale_for_pairs((const float *)weights, count), scale);
    int32_t words[LONGEST_RUN];
    for (int i = 0; i < count / (int)arithmetic; i += LANES, weights += arithmetic)
        store(words + i, (Floats)to_words(arithmetic, weights, 1 / scale));
    header->scales[column] = scale;
    header->first_sums[column] = arithmetic == INT8 ? opposite_of_offset((int8_t *)words, count) : 0;
    for (int i = 0; i < count / (int)arithmetic; i++)
        memcpy((int32_t *)(header + 1) + i * BAND + column, words + i, 4);
}

size_t packed_weights_size(const Linear *linear) {
    size_t runs = round_up(linear->inputs, linear->run) / linear->run;
    size_t words = linear->inputs / linear->arithmetic;
    return linear->outputs / BAND * (runs * sizeof(RunHeader) + words * BAND * 4);
}

// `weights` is [outputs][inputs], as torch keeps them.
void pack_weights(const Linear *linear, const float *weights) {
    char *packed = linear->weights;
    for (int output = 0; output < linear->outputs; output += BAND) {
        for (int first = 0; first < linear->inputs; first += linear->run) {
            int count = lesser(linear->run, linear->inputs - first);
            RunHeader *header = (RunHeader *)packed;
            for (int column = 0; column < BAND; column++) {
                const float *row = weights + (size_t)(output + column) * linear->inputs + first;
                Floats values[LONGEST_RUN / LANES];
                for (int i = 0; i < count; i += LANES)
                    values[i / LANES] = load(row + i) / load(linear->balance + first + i);
                if (linear->arithmetic == FLOAT32) pack_column(FLOAT32, values, count, header, column);
                if (linear->arithmetic == INT16) pack_column(INT16, values, count, header, column);
                if (linear->arithmetic == INT8) pack_column(INT8, values, count, header, column);
            }
            packed += run_size(count / linear->arithmetic);
        }
    }
}
