// The innermost loop of a matmul, and the memory layout of its operands.
//
// A matmul computes y[row][output] from x[row][input] and weights[output][input]. Each row is a token. The
// work is divided into these units:
//   word   32 bits of consecutive inputs: one float32, two int16 or four int8 values
//   line   a cache line, which holds LINE_WORDS words
//   group  consecutive inputs that share a quantization scale (see quantize.c)
//   panel  PANEL consecutive columns of a Matrix
//   tile   TILE_ROWS rows by PANEL columns of y, whose sums stay in registers for a whole group
//   band   the columns of TILES_PER_BAND tiles side by side, which are computed together
//
// One step broadcasts one word of each of a tile's rows, multiplies it by one word of each of the band's
// columns, and adds the results to the sums. Since a step deals in words, one loop serves all three dtypes.
// int16 also has a second loop, which uses Winograd's inner product on half a tile at a time (see
// winograd_step).
//
// Both operands are packed in the order in which the steps need them, so a matmul reads memory sequentially:
//   weights  for each band: the outlier channels as [outlier][column], and then for each group a GroupHeader
//            followed by words as [step][column]
//   inputs   the outlier channels as [row][LINE_WORDS], and then for each group and each tile a TileHeader
//            followed by words as [line][row][LINE_WORDS]
#pragma once
#include "kernels.h"
#include "simd.h"

enum { LINE_WORDS = 16, LINE_BYTES = 64 };  // a cache line
enum { MAX_GROUP_SIZE = 384 };
_Static_assert(MAX_OUTLIERS <= LINE_WORDS, "a row's outlier channels must fit in one line");

// A tile's sums. The compiler keeps only the array of the dtype in use, which takes most of the registers.
typedef struct {
    Floats float32[TILE_ROWS][TILE_VECTORS];
    Unsigned int16[TILE_ROWS][TILE_VECTORS];
    Sums8 int8[TILE_ROWS][TILE_VECTORS];
} Tile;

// The number of columns in a band.
enum { BAND = TILES_PER_BAND * PANEL };

// Precedes the packed weights of one group of one band.
typedef struct {
    float scales[BAND];
    int32_t initial_sums[BAND];  // start values that cancel what INT8_OFFSET or winograd_step will add
} GroupHeader;

// Precedes the packed inputs of one group of one tile.
typedef struct {
    // Only the first TILE_ROWS values of each array are used. The others pad the header to one cache line.
    float scales[LINE_WORDS / 2];
    uint32_t initial_sums[LINE_WORDS / 2];  // start values that cancel what winograd_step will add
} TileHeader;
_Static_assert(TILE_ROWS <= LINE_WORDS / 2, "a tile's header must fit in one line");

// Returns the address of one value of a matrix.
INLINE float *at(Matrix matrix, size_t row, size_t column) {
    return matrix.values + column / PANEL * matrix.panel_stride + row * PANEL + column % PANEL;
}
// Returns a view of the matrix that starts at this row and column.
INLINE Matrix submatrix(Matrix matrix, size_t row, size_t column) {
    matrix.values = at(matrix, row, column);
    return matrix;
}

INLINE size_t group_bytes(int words) { return sizeof(GroupHeader) + (size_t)words * BAND * 4; }
INLINE size_t tile_bytes(int words) { return sizeof(TileHeader) + (size_t)words * TILE_ROWS * 4; }
INLINE int count_tiles(int rows) { return (rows + TILE_ROWS - 1) / TILE_ROWS; }

// Returns the size of the packed outlier channels, which is the offset of the first group of packed inputs.
INLINE size_t outlier_bytes(int tiles) { return (size_t)tiles * TILE_ROWS * LINE_BYTES; }

// Returns the size of one band of packed weights.
INLINE size_t band_bytes(const Linear *linear) {
    size_t groups = round_up(linear->inputs, linear->group_size) / linear->group_size;
    size_t words = linear->n_outliers + linear->inputs / linear->dtype;
    return groups * sizeof(GroupHeader) + words * BAND * 4;
}

#define FOR_EACH_OF(count, i) UNROLLED for (int i = 0; i < (int)(count); i++)
#define FOR_EACH_TILE(t) UNROLLED for (int t = 0; t < TILES_PER_BAND; t++)
#define FOR_EACH_VECTOR(v) UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
#define FOR_EACH_SUM(row, v) UNROLLED for (int row = 0; row < TILE_ROWS; row++) FOR_EACH_VECTOR(v)

// Without a dot product instruction, multiplying and adding are separate instructions. A row is then faster
// if all of its multiplications come before its additions.
#ifdef DOT_PRODUCT
#define ADD_PRODUCTS(sums, dot, x, w) FOR_EACH_VECTOR(v) sums[v] = dot(sums[v], x, w[v])
#else
#define ADD_PRODUCTS(sums, dot, x, w)                              \
    __typeof__(*sums) products[TILE_VECTORS] = {0};                \
    FOR_EACH_VECTOR(v) products[v] = dot(products[v], x, w[v]);    \
    FOR_EACH_VECTOR(v) PIN(products[v]);                           \
    FOR_EACH_VECTOR(v) sums[v] += products[v]
#endif

// Adds x * w to one row of a tile. Without PIN, compilers regroup the additions of many steps, and run out of
// registers.
INLINE void add_to_row(Tile *tile, Dtype dtype, int row, Ints x, const Ints *w) {
    if (dtype == FLOAT32) {
        FOR_EACH_VECTOR(v)
            tile->float32[row][v] = multiply_add((Floats)x, (Floats)w[v], tile->float32[row][v]);
        FOR_EACH_VECTOR(v) PIN(tile->float32[row][v]);
        PIN(x);  // otherwise a sum may take over x's register, and must be moved back
    } else if (dtype == INT16) {
        ADD_PRODUCTS(tile->int16[row], dot16, x, w);
        FOR_EACH_VECTOR(v) PIN(tile->int16[row][v]);
    } else {
        ADD_PRODUCTS(tile->int8[row], dot8, x, w);
        FOR_EACH_VECTOR(v) PIN(tile->int8[row][v]);
    }
}

// Performs one step, as described at the top of this file, for the first `n_rows` rows of the tiles. `rows`
// points at the input word of the first row, and each further row's word is one cache line later. `columns`
// points at the weights: one word for each column of the band, stored consecutively.
INLINE void matmul_step(Tile *tiles, Dtype dtype, int n_rows, const int32_t *rows, const int32_t *columns) {
    Ints w[TILES_PER_BAND][TILE_VECTORS];
    FOR_EACH_TILE(t) {
        FOR_EACH_VECTOR(v) w[t][v] = (Ints)load(columns + t * PANEL + v * ELEMENTS);
        FOR_EACH_VECTOR(v) PIN(w[t][v]);  // otherwise it may be reloaded for each row
    }
    FOR_EACH_OF(n_rows, row) {
        int32_t word;
        memcpy(&word, rows + row * LINE_WORDS, sizeof word);
        Ints x = word + (Ints){0};
        FOR_EACH_TILE(t) add_to_row(tiles + t, dtype, row, x, w[t]);
    }
    FOR_EACH_TILE(t) FOR_EACH_VECTOR(v) PIN(w[t][v]);
}

// winograd_step needs more registers than matmul_step, so it takes only half of a tile's rows.
enum { WINOGRAD_ROWS = TILE_ROWS / 2 };
_Static_assert(TILE_ROWS % 2 == 0, "a tile must split into two halves");

// Performs two int16 steps for WINOGRAD_ROWS rows: the step at `rows` and `columns`, and the step that comes
// LINE_WORDS steps later. Below, x0 and w0 are an input and a weight of the first step, and x1 and w1 are
// those of the second.
//
// The first vector of each tile's columns uses Winograd's inner product (1968), which trades one
// multiplication for two additions:
//   x0 * w0 + x1 * w1 = (x0 + w1) * (x1 + w0) - x0 * x1 - w0 * w1
// x0 * x1 depends only on the row, and w0 * w1 only on the column. So quantize.c sums each of these terms
// over the group beforehand, and stores the negated sums in the headers' `initial_sums`. The integer result
// is exact as long as x + w fits in 16 bits, even if a 32-bit sum wraps around part of the way through.
//
// A tile's columns after the first vector are multiplied as usual, so that both the CPU's multipliers and
// its adders stay busy.
INLINE void winograd_step(Tile *tiles, const int32_t *rows, const int32_t *columns) {
    typedef uint16_t Halves __attribute__((vector_size(4 * ELEMENTS)));
    Ints w[2][TILES_PER_BAND][TILE_VECTORS], x[2];
    FOR_EACH_OF(2, line) FOR_EACH_TILE(t) FOR_EACH_VECTOR(v) {
        w[line][t][v] = (Ints)load(columns + line * LINE_WORDS * BAND + t * PANEL + v * ELEMENTS);
        PIN(w[line][t][v]);
    }
    FOR_EACH_OF(WINOGRAD_ROWS, row) {
        FOR_EACH_OF(2, line) {
            int32_t word;
            memcpy(&word, rows + (line * TILE_ROWS + row) * LINE_WORDS, sizeof word);
            x[line] = word + (Ints){0};
            PIN(x[line]);
        }
        FOR_EACH_TILE(t) {
            Unsigned *sums = tiles[t].int16[row];
            Halves first = (Halves)x[0] + (Halves)w[1][t][0], second = (Halves)x[1] + (Halves)w[0][t][0];
            sums[0] = dot16(sums[0], (Ints)first, (Ints)second);
            PIN(sums[0]);
            FOR_EACH_OF(2, line) UNROLLED for (int v = 1; v < TILE_VECTORS; v++) {
                sums[v] = dot16(sums[v], x[line], w[line][t][v]);
                PIN(sums[v]);
            }
            // The PINs from here on keep a sum from taking over an operand's register.
            PIN(first);
            PIN(second);
        }
        FOR_EACH_OF(2, line) PIN(x[line]);
    }
    FOR_EACH_OF(2, line) FOR_EACH_TILE(t) FOR_EACH_VECTOR(v) PIN(w[line][t][v]);
}
