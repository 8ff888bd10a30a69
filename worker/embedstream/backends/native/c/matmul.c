// Matrix multiplication: y = x * weights + bias, on operands that quantize.c has packed. tile.h
// defines the terms group, tile and band.
//
// The loops run over bands, then groups, then tiles. The weights of one group of one band therefore stay in
// the L1 cache while all rows are multiplied by them. At the end of a group, the integer sums are dequantized
// (multiplied by the weights' scale and the inputs' scale) and added to y in float32. That band of y stays in
// the cache too. The outlier channels are multiplied in float32, at the end of the band's last group.
#include "tile.h"

// Each time a tile runs LINE_WORDS steps, it prefetches at most this many bytes of weights. At this rate,
// eight tiles prefetch the whole of the next group.
enum { PREFETCH_BYTES = LINE_BYTES * BAND / 8 };

// Says where the sums of one group go, and what is added to them first. The pointers are for the first row.
typedef struct {
    // Either the bias, or what y holds so far. From one tile to the next, the addend advances by
    // `addend_stride` floats, so a stride of 0 gives every tile the same bias.
    Matrix addend;
    size_t addend_stride;
    Matrix y;
    // The remaining fields are set only for a band's last group.
    const float *bias;  // NULL unless the bias still has to be added
    int n_outliers;
    const int32_t *outliers, *outlier_weights;
} Epilogue;

// Writes `rows` rows of a band's tiles to y, from the row `first` on. The sums are dequantized on the way.
INLINE void write_sums(Dtype dtype, Tile *tiles, int first, int rows, const TileHeader *inputs,
                       const GroupHeader *weights, const Epilogue *epilogue) {
    HIDE_ADDRESS(epilogue);  // otherwise its fields would occupy registers during the steps
    Matrix addend = submatrix(epilogue->addend, first, 0), y = submatrix(epilogue->y, first, 0);
    Floats scales[TILES_PER_BAND][TILE_VECTORS];
    FOR_EACH_TILE(t) FOR_EACH_VECTOR(v) scales[t][v] = load(weights->scales + t * PANEL + v * ELEMENTS);
    FOR_EACH_OF(rows, row) {
        Floats row_scale = splat(inputs->scales[first + row]);
        FOR_EACH_TILE(t) FOR_EACH_VECTOR(v) {
            Floats total = load(at(addend, row, t * PANEL + v * ELEMENTS));
            Ints sum = dtype == INT8 ? widen8(tiles[t].int8[row][v]) : (Ints)tiles[t].int16[row][v];
            if (dtype == FLOAT32) total += tiles[t].float32[row][v];
            else total = multiply_add(__builtin_convertvector(sum, Floats) * scales[t][v], row_scale, total);
            PIN(total);
            tiles[t].float32[row][v] = total;
        }
    }
    if (epilogue->bias)
        FOR_EACH_TILE(t) FOR_EACH_VECTOR(v) FOR_EACH_OF(rows, row)
            tiles[t].float32[row][v] += load(epilogue->bias + t * PANEL + v * ELEMENTS);
    const int32_t *outliers = epilogue->outliers + first * LINE_WORDS;
    for (int i = 0; i < epilogue->n_outliers; i++)
        matmul_step(tiles, FLOAT32, rows, outliers + i, epilogue->outlier_weights + i * BAND);
    FOR_EACH_TILE(t) FOR_EACH_OF(rows, row) FOR_EACH_VECTOR(v)
        store(at(y, row, t * PANEL + v * ELEMENTS), tiles[t].float32[row][v]);
}

INLINE void prefetch(uintptr_t address, int bytes) {
    FOR_EACH_OF(bytes / LINE_BYTES, i) __builtin_prefetch((void *)(address + i * LINE_BYTES));
}

// Computes y = addend + inputs * weights for one group, TILE_ROWS rows and one band. Meanwhile it prefetches
// the weights from the address `ahead` on: `pace` bytes for every LINE_WORDS steps.
INLINE void matmul_tile(Dtype dtype, const TileHeader *inputs, const GroupHeader *weights, int words,
                        uintptr_t ahead, size_t pace, const Epilogue *epilogue) {
    Tile tiles[TILES_PER_BAND] = {0};
    if (dtype == INT8 && INT8_OFFSET != 0)
        FOR_EACH_TILE(t) FOR_EACH_SUM(row, v)
            tiles[t].int8[row][v] = (Sums8)load(weights->initial_sums + t * PANEL + v * ELEMENTS);

    const int32_t *x = (const int32_t *)(inputs + 1), *w = (const int32_t *)(weights + 1);
    const int32_t *end = w + words * BAND;
    do {
        prefetch(ahead, PREFETCH_BYTES);
        ahead += pace;
        FOR_EACH_OF(LINE_WORDS, i) matmul_step(tiles, dtype, TILE_ROWS, x + i, w + i * BAND);
        x += TILE_ROWS * LINE_WORDS;
        w += LINE_WORDS * BAND;
    } while (w < end);
    write_sums(dtype, tiles, 0, TILE_ROWS, inputs, weights, epilogue);
}

// Does the same as matmul_tile in int16, but with winograd_step, and for one half of the rows at a time.
INLINE void winograd_tile(const TileHeader *inputs, const GroupHeader *weights, int words, uintptr_t ahead,
                          size_t pace, const Epilogue *epilogue) {
    for (int first = 0; first < TILE_ROWS; first += WINOGRAD_ROWS) {
        Tile tiles[TILES_PER_BAND] = {0};
        FOR_EACH_TILE(t) {
            Unsigned column_sums = (Unsigned)load(weights->initial_sums + t * PANEL);
            FOR_EACH_OF(WINOGRAD_ROWS, row)
                tiles[t].int16[row][0] = column_sums + inputs->initial_sums[first + row];
        }
        for (int word = 0; word < words; word += 2 * LINE_WORDS) {
            // This loop is faster if it is not unrolled, and if each iteration prefetches a little.
            _Pragma("GCC unroll 1") for (int i = 0; i < LINE_WORDS; i += 2) {
                prefetch(ahead, 2 * PREFETCH_BYTES / LINE_WORDS);
                ahead += 2 * pace / LINE_WORDS;
                const int32_t *x = (const int32_t *)(inputs + 1) + first * LINE_WORDS + word * TILE_ROWS + i;
                const int32_t *w = (const int32_t *)(weights + 1) + (word + i) * BAND;
                HIDE_ADDRESS(x);
                HIDE_ADDRESS(w);
                FOR_EACH_OF(2, j) winograd_step(tiles, x + j, w + j * BAND);
            }
        }
        write_sums(INT16, tiles, first, WINOGRAD_ROWS, inputs, weights, epilogue);
    }
}

// Calls matmul_tile or winograd_tile for every tile of rows. A model's weights do not fit in any cache, so
// the tiles prefetch the next group's weights, each tile an equal share.
INLINE void matmul_group_as(Dtype dtype, bool winograd, const char *inputs, const GroupHeader *weights,
                            int words, int tiles, Epilogue *epilogue) {
    uintptr_t ahead = (uintptr_t)weights + group_bytes(words);
    int lines = words / LINE_WORDS;
    size_t pace = min_int(PREFETCH_BYTES, round_up(group_bytes(words) / (lines * tiles) + 1, 8));
    for (; tiles; tiles--, inputs += tile_bytes(words)) {
        if (winograd) winograd_tile((const TileHeader *)inputs, weights, words, ahead, pace, epilogue);
        else matmul_tile(dtype, (const TileHeader *)inputs, weights, words, ahead, pace, epilogue);
        ahead += lines * pace;
        epilogue->addend.values += epilogue->addend_stride;
        epilogue->y.values += TILE_ROWS * PANEL;
        epilogue->outliers += TILE_ROWS * LINE_WORDS;
    }
}

// Each branch is compiled for a constant dtype. `noinline` leaves all the registers to these loops.
__attribute__((noinline)) static void matmul_group(const Linear *linear, const char *x, const void *weights,
                                                   int words, int tiles, Epilogue epilogue) {
    Dtype dtype = linear->dtype;
    if (linear->winograd) matmul_group_as(INT16, true, x, weights, words, tiles, &epilogue);
    else if (dtype == INT16) matmul_group_as(INT16, false, x, weights, words, tiles, &epilogue);
    else if (dtype == INT8) matmul_group_as(INT8, false, x, weights, words, tiles, &epilogue);
    else matmul_group_as(FLOAT32, false, x, weights, words, tiles, &epilogue);
}

// Computes the given range of the outputs, and writes them to y from its column 0. If `accumulate` is true,
// they are added to what y holds, as a residual connection needs. Whole tiles are written, so `rows` is
// rounded up.
void matmul(const Linear *linear, const void *packed, int rows, Range outputs, bool accumulate, Matrix y) {
    int tiles = count_tiles(rows), n_outliers = linear->n_outliers;
    int all_words = linear->inputs / linear->dtype, group_words = linear->group_size / linear->dtype;
    const char *weights = (char *)linear->weights + outputs.first / BAND * band_bytes(linear);
    _Alignas(64) float bias_values[TILE_ROWS * BAND];
    Matrix bias_tiles = {bias_values, TILE_ROWS * PANEL};
    for (int output = outputs.first; output < outputs.end; output += BAND) {
        const float *bias = linear->bias + output;
        prefetch((uintptr_t)(bias + BAND), sizeof(float) * BAND);
        Matrix band = submatrix(y, 0, output - outputs.first);
        Epilogue epilogue = {.y = band, .outliers = packed, .outlier_weights = (const int32_t *)weights};
        if (!accumulate)  // Every tile starts with the same values, so one small buffer serves them all.
            FOR_EACH_TILE(t) FOR_EACH_SUM(row, v)
                store(at(bias_tiles, row, t * PANEL + v * ELEMENTS), load(bias + t * PANEL + v * ELEMENTS));
        weights += n_outliers * BAND * sizeof(float);
        const char *inputs = (const char *)packed + outlier_bytes(tiles);
        for (int first = 0; first < all_words; first += group_words) {
            int words = min_int(group_words, all_words - first);
            bool starts_with_bias = first == 0 && !accumulate;
            epilogue.addend = starts_with_bias ? bias_tiles : band;
            epilogue.addend_stride = starts_with_bias ? 0 : TILE_ROWS * PANEL;
            if (first + words == all_words)
                epilogue.bias = accumulate ? bias : NULL, epilogue.n_outliers = n_outliers;
            matmul_group(linear, inputs, weights, words, tiles, epilogue);
            inputs += tiles * tile_bytes(words);
            weights += group_bytes(words);
        }
    }
}
