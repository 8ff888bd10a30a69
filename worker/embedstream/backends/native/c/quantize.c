// Quantizes the two operands of a matmul, and packs them in the layout that tile.h describes. In float32 they
// are only packed.
//
// The scheme is symmetric group quantization. A token's inputs, and an output's weights, are split into
// groups of `group_size` consecutive values. Each group gets a scale of its own, and each value is stored as
// round(value / scale). Weights are quantized once, at load time. Inputs are quantized before every matmul,
// from their own values, so no text can exceed the range of the integers.
//
// One large value forces a large scale on its whole group, and so makes the other values coarse. Three
// measures prevent that, and none of them changes the exact result of the matmul:
// - Outlier channels, which Python chooses, are left out of the groups, and are multiplied in float32.
// - Each input is multiplied by its channel's smoothing scale, and the channel's weights are divided by it.
// - In int8, the inputs are split into runs of 64 (the constant ROTATED). A run and its weights get the same
//   Hadamard rotation, which spreads a large value evenly over the run. int16 would gain little, since its
//   scale depends mostly on a group's Euclidean norm, which a rotation does not change.
//
// The scale is not simply the largest value divided by the largest integer, because a group's dot product
// must also fit in its accumulator: 32 bits, or only 16 for int8 on x86 without VNNI. The scale is chosen so
// that the group's Euclidean norm, once quantized, is at most the square root of the accumulator's maximum.
// By the Cauchy-Schwarz inequality, no dot product of two groups can then overflow, whatever the text.
#include <math.h>

#include "tile.h"

// The largest Euclidean norm that a group may have after it is divided by its scale. Rounding then moves each
// value by up to 0.5, so each limit leaves a margin below the square root of the accumulator's maximum. In
// int16, rounding adds less than 10 to the norm of a group of MAX_GROUP_SIZE values. In int8, each 16-bit sum
// takes half of a group of at most 256 values, and rounding adds less than 5.7 to the norm of that half.
#define INT16_MAX_NORM 46300.f  // sqrt(2^31) is 46,340.9
#define INT8_MAX_NORM 175.f     // sqrt(2^15) is 181.0
// The square of a value below MIN_SCALE underflows in float32. If a group holds only such values, its
// computed norm is too small, and a scale taken from that norm would be too small as well. So no scale is
// ever below this minimum, with which such values quantize to about 0.
#define MIN_SCALE 1e-19f
// winograd_step adds an input to a weight in 16 bits, so the two must share the range of int16. The inputs
// get the larger share, because a group of inputs more often has one large value.
enum { WINOGRAD_MAX_INPUT = 20767, WINOGRAD_MAX_WEIGHT = 32767 - WINOGRAD_MAX_INPUT };

enum { ROTATED = WIDTH_UNIT, ROTATED_VECTORS = ROTATED / ELEMENTS };
INLINE float rotation_scale(Dtype dtype) { return dtype == INT8 ? 1 / sqrtf(ROTATED) : 1; }

INLINE float max_float(float a, float b) { return a > b ? a : b; }  // NaN if b is NaN

// The sum of squares and the largest magnitude in a group, kept separately for each SIMD element.
typedef struct {
    Floats squares, max_abs;
} GroupStats;

INLINE void update_stats(GroupStats *stats, Floats x, bool with_squares) {
    if (with_squares) stats->squares = multiply_add(x, x, stats->squares);
    stats->max_abs = maximum(stats->max_abs, absolute(x));
}

// Returns a group's scale. If any value is not finite then neither is the scale, so that NaN and infinity
// reach the output, where they are detected.
INLINE float choose_scale(Dtype dtype, GroupStats stats) {
    if (dtype == FLOAT32) return 1;
    float total = reduce_sum(stats.squares);
    if (dtype == INT16) {
        // Besides the limit on the norm, each quantized value must be at most 32,767. To avoid searching for
        // the group's largest value, we use an upper bound on it. Each SIMD element has summed the squares of
        // its own values, and no value exceeds the square root of the largest of those sums. The bound costs
        // little accuracy: the limit of 32,767 matters only when one value dominates the group, and the bound
        // is then nearly equal to that value.
        const float bound_ratio = INT16_MAX_NORM / 32767 * (INT16_MAX_NORM / 32767);
        total = max_float(reduce_max(stats.squares) * bound_ratio, total);
        return max_float(MIN_SCALE, sqrtf(total) * (1 / INT16_MAX_NORM));
    }
    float max_abs_scale = max_float(reduce_max(stats.max_abs) * (1.f / 127), MIN_SCALE);
    // int8 values cannot overflow a 32-bit sum. `total * 0` makes the scale NaN if a value is not finite.
    if (INT8_SUM_BITS == 32) return max_float(max_abs_scale, total * 0);

    // A 32-bit word holds four int8 values. The first two go to one 16-bit sum, and the last two to another.
    static const float first_two[16] = {1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0};
    float first = reduce_sum(stats.squares * load(first_two));
    return max_float(max_abs_scale, sqrtf(max_float(first, total - first)) * (1 / INT8_MAX_NORM));
}

// Returns the scale of an int16 group. It keeps each quantized value's magnitude within `max_value`, and the
// group's norm within INT16_MAX_NORM.
INLINE float choose_winograd_scale(GroupStats stats, int max_value) {
    float max_abs_scale = max_float(reduce_max(stats.max_abs) * (1.f / max_value), MIN_SCALE);
    return max_float(max_abs_scale, sqrtf(reduce_sum(stats.squares)) * (1 / INT16_MAX_NORM));
}

// Returns the negative of the sum of x0 * x1, or of w0 * w1, in Winograd's inner product (see tile.h).
// `words` is a row's or a column's first line, and each further line is `line_stride` words later.
INLINE uint32_t winograd_correction(const int32_t *words, int lines, int line_stride) {
    Unsigned sums = {0};
    for (int line = 0; line < lines; line += 2, words += 2 * line_stride)
        UNROLLED for (int i = 0; i < LINE_WORDS; i += ELEMENTS)
            sums = dot16(sums, (Ints)load(words + i), (Ints)load(words + line_stride + i));
    // Each round adds the two halves of the vector, until every element holds the total.
    UNROLLED for (int added = 1; added < ELEMENTS; added *= 2) {
        Floats halves[2];
        interleave((Floats)sums, (Floats)sums, halves);
        sums = (Unsigned)halves[0] + (Unsigned)halves[1];
    }
    return -sums[0];
}

// Quantizes 1, 2 or 4 vectors of values into one vector of words. The order of the words depends on the
// instruction set, but both operands pass through here, so their orders match.
INLINE Ints quantize_vector(Dtype dtype, const Floats *values, float factor) {
    if (dtype == FLOAT32) return (Ints)values[0];
    Ints halves = narrow16(round_to_int(values[0] * factor), round_to_int(values[1] * factor));
    if (dtype == INT16) return halves;
    return narrow8(halves, narrow16(round_to_int(values[2] * factor), round_to_int(values[3] * factor)));
}

// Applies a Hadamard rotation to ROTATED values. Each round replaces pairs of values with their sum and their
// difference. The two values of a pair always lie in different vectors. So between rounds we interleave the
// vectors, which lets values that began in the same vector form a pair. The order of the results does not
// matter, since both operands pass through here.
// The caller must first multiply the values by `rotation_scale`.
INLINE void rotate(Floats values[ROTATED_VECTORS]) {
    enum { HALF = ROTATED_VECTORS / 2 };
    UNROLLED for (int mixed = 1; mixed < ROTATED; mixed *= 2) {
        Floats next[ROTATED_VECTORS];
        FOR_EACH_OF(HALF, i) {
            Floats sum = values[i] + values[i + HALF], difference = values[i] - values[i + HALF];
            next[2 * i] = sum, next[2 * i + 1] = difference;
            if (mixed < ELEMENTS) interleave(sum, difference, next + 2 * i);
        }
        FOR_EACH_OF(ROTATED_VECTORS, i) values[i] = next[i];
    }
}

// Quantizes one group of TILE_ROWS rows at once, so that the CPU can overlap the rows' chains of additions.
INLINE void quantize_tile(Dtype dtype, bool winograd, Matrix x, const float *smoothing, int count,
                          TileHeader *header) {
    const int step = dtype == INT8 ? ROTATED_VECTORS : TILE_VECTORS;  // in vectors
    Floats smoothed[TILE_ROWS][MAX_GROUP_SIZE / ELEMENTS];
    GroupStats stats[TILE_ROWS] = {0};
    for (int first = 0; first < count / ELEMENTS; first += step) {
        Floats scales[ROTATED_VECTORS], values[ROTATED_VECTORS];
        FOR_EACH_OF(step, v) scales[v] = load(smoothing + (first + v) * ELEMENTS) * rotation_scale(dtype);
        FOR_EACH_OF(TILE_ROWS, row) {
            FOR_EACH_OF(step, v) values[v] = load(at(x, row, v * ELEMENTS)) * scales[v];
            if (dtype == INT8) rotate(values);
            FOR_EACH_OF(step, v) {
                // If int8 sums have 32 bits, the squares serve only to detect a value that is not finite. The
                // rotation spreads such a value over its whole run, so one vector of each run is enough.
                bool needs_squares = dtype != INT8 || INT8_SUM_BITS < 32 || v == 0;
                update_stats(stats + row, smoothed[row][first + v] = values[v], needs_squares);
            }
        }
        x = submatrix(x, 0, step * ELEMENTS);
    }
    float factors[TILE_ROWS];
    FOR_EACH_OF(TILE_ROWS, row) {
        if (winograd) header->scales[row] = choose_winograd_scale(stats[row], WINOGRAD_MAX_INPUT);
        else header->scales[row] = choose_scale(dtype, stats[row]);
        factors[row] = 1 / header->scales[row];
    }

    const uint32_t offsets = dtype == INT8 ? INT8_OFFSET * 0x01010101u : 0;  // to make bytes unsigned
    int32_t *line = (int32_t *)(header + 1);
    for (int first = 0; first < count / ELEMENTS; line += TILE_ROWS * LINE_WORDS) {
        UNROLLED for (int word = 0; word < LINE_WORDS; word += ELEMENTS, first += dtype) {
            FOR_EACH_OF(TILE_ROWS, row) {
                Unsigned words = (Unsigned)quantize_vector(dtype, smoothed[row] + first, factors[row]);
                store(line + row * LINE_WORDS + word, (Floats)(words ^ offsets));
            }
        }
    }
    if (!winograd) return;
    FOR_EACH_OF(TILE_ROWS, row)
        header->initial_sums[row] = winograd_correction((int32_t *)(header + 1) + row * LINE_WORDS,
                                                        count / INT16 / LINE_WORDS, TILE_ROWS * LINE_WORDS);
}

INLINE void quantize_groups(Dtype dtype, bool winograd, const Linear *linear, Matrix x, int tiles,
                            Range inputs, char *packed) {
    int group_size = linear->group_size;
    packed += outlier_bytes(tiles) + inputs.first / group_size * tiles * tile_bytes(group_size / dtype);
    for (int first = inputs.first; first < inputs.end; first += group_size) {
        int count = min_int(group_size, inputs.end - first);
        for (int tile = 0; tile < tiles; tile++, packed += tile_bytes(count / dtype))
            quantize_tile(dtype, winograd, submatrix(x, tile * TILE_ROWS, first - inputs.first),
                          linear->smoothing + first, count, (TileHeader *)packed);
    }
}

static void copy_outliers(const Linear *linear, Matrix x, int tiles, Range inputs, float *packed) {
    for (int i = 0; i < linear->n_outliers; i++) {
        int channel = linear->outliers[i];
        if (channel < inputs.first || channel >= inputs.end) continue;
        const float *column = at(x, 0, channel - inputs.first);
        for (int row = 0; row < tiles * TILE_ROWS; row++) packed[row * LINE_WORDS + i] = column[row * PANEL];
    }
}

static void update_peaks(float *peaks, Matrix x, int rows, int columns) {
    for (int column = 0; column < columns; column += ELEMENTS)
        for (int row = 0; row < rows; row++)
            store(peaks + column, maximum(load(peaks + column), absolute(load(at(x, row, column)))));
}

// Returns a number of bytes that is enough for any dtype and group size.
size_t packed_inputs_size(int rows, int inputs) {
    int tiles = count_tiles(rows);
    return outlier_bytes(tiles) + (size_t)tiles * (inputs / LINE_WORDS) * tile_bytes(LINE_WORDS);
}

// Packs a range of the inputs, which x holds from its column 0. The range must start at the start of a group.
// Whole tiles are read, so `rows` is rounded up.
void quantize_inputs(const Linear *linear, Matrix x, int rows, Range inputs, void *packed) {
    int tiles = count_tiles(rows);
    if (linear->winograd) quantize_groups(INT16, true, linear, x, tiles, inputs, packed);
    else if (linear->dtype == INT16) quantize_groups(INT16, false, linear, x, tiles, inputs, packed);
    else if (linear->dtype == INT8) quantize_groups(INT8, false, linear, x, tiles, inputs, packed);
    else quantize_groups(FLOAT32, false, linear, x, tiles, inputs, packed);
    copy_outliers(linear, x, tiles, inputs, packed);
    if (linear->peaks) update_peaks(linear->peaks + inputs.first, x, rows, inputs.end - inputs.first);
}

// With 16-bit sums, the instruction (maddubs) saturates the sum of each two adjacent products. Inputs go up
// to 255, so it never saturates if the two quantized weights' magnitudes add up to at most 128. Returns the
// smallest scale that ensures this.
static float scale_for_pairs(const float *weights, int count) {
    float peak = 0;
    for (int i = 0; i < count; i += 2) peak = max_float(peak, fabsf(weights[i]) + fabsf(weights[i + 1]));
    return peak / 127;
}

// On x86, the int8 instructions need unsigned inputs, so INT8_OFFSET is added to every input. That makes a
// dot product too large by INT8_OFFSET times the sum of the weights. This function returns the negative of
// that excess, and the matmul starts its sum from that value. A sum may overflow part of the way through,
// which is harmless: it wraps around, and is correct in the end as long as the true dot product fits.
static int32_t offset_correction(const int8_t *weights, int count) {
    int first_two = 0, last_two = 0;
    for (int i = 0; i < count; i += 4) {
        first_two -= INT8_OFFSET * (weights[i] + weights[i + 1]);
        last_two -= INT8_OFFSET * (weights[i + 2] + weights[i + 3]);
    }
    if (INT8_SUM_BITS == 32) return first_two + last_two;
    return (int32_t)((uint32_t)last_two << 16 | (uint16_t)first_two);
}

INLINE void quantize_column(Dtype dtype, bool winograd, const Floats *weights, int count, GroupHeader *header,
                            int column) {
    GroupStats stats = {0};
    for (int v = 0; v < count / ELEMENTS; v++) update_stats(&stats, weights[v], true);
    float scale = winograd ? choose_winograd_scale(stats, WINOGRAD_MAX_WEIGHT) : choose_scale(dtype, stats);
    if (dtype == INT8 && INT8_SUM_BITS == 16)
        scale = max_float(scale_for_pairs((const float *)weights, count), scale);
    int32_t words[MAX_GROUP_SIZE];
    for (int i = 0; i < count / (int)dtype; i += ELEMENTS, weights += dtype)
        store(words + i, (Floats)quantize_vector(dtype, weights, 1 / scale));
    header->scales[column] = scale;
    header->initial_sums[column] = dtype == INT8 ? offset_correction((int8_t *)words, count) : 0;
    if (winograd)
        header->initial_sums[column] = winograd_correction(words, count / INT16 / LINE_WORDS, LINE_WORDS);
    for (int i = 0; i < count / (int)dtype; i++)
        memcpy((int32_t *)(header + 1) + i * BAND + column, words + i, 4);
}

size_t packed_weights_size(const Linear *linear) { return linear->outputs / BAND * band_bytes(linear); }

// Divides a group of weights by their smoothing scales. The weights of an outlier channel become zeros.
static void smooth_weights(Dtype dtype, const float *weights, const float *smoothing, int count,
                           Floats *values) {
    for (int i = 0; i < count; i += ELEMENTS) {
        Floats scales = load(smoothing + i), smoothed = load(weights + i) / scales * rotation_scale(dtype);
        values[i / ELEMENTS] = (Floats)((Ints)smoothed & (scales != 0));
    }
    for (int i = 0; dtype == INT8 && i < count; i += ROTATED) rotate(values + i / ELEMENTS);
}

// `weights` is [outputs][inputs], as in torch.nn.Linear. The result is written to linear->weights.
void quantize_weights(const Linear *linear, const float *weights) {
    char *packed = linear->weights;
    size_t inputs = linear->inputs;
    for (int output = 0; output < linear->outputs; output += BAND, weights += BAND * inputs) {
        for (int i = 0; i < linear->n_outliers; i++)
            for (int column = 0; column < BAND; column++, packed += sizeof(float))
                memcpy(packed, weights + column * inputs + linear->outliers[i], sizeof(float));
        for (int first = 0; first < linear->inputs; first += linear->group_size) {
            int count = min_int(linear->group_size, linear->inputs - first);
            GroupHeader *header = (GroupHeader *)packed;
            for (int column = 0; column < BAND; column++) {
                Floats values[MAX_GROUP_SIZE / ELEMENTS];
                smooth_weights(linear->dtype, weights + column * inputs + first, linear->smoothing + first,
                               count, values);
                bool winograd = linear->winograd && column % PANEL < ELEMENTS;  // a tile's first vector
                if (linear->dtype == FLOAT32) quantize_column(FLOAT32, false, values, count, header, column);
                if (linear->dtype == INT16) quantize_column(INT16, winograd, values, count, header, column);
                if (linear->dtype == INT8) quantize_column(INT8, false, values, count, header, column);
            }
            packed += group_bytes(count / linear->dtype);
        }
    }
}
