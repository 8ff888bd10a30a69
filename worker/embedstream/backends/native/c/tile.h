// The innermost loop of a product with weights, and how its operands lie in memory.
//
// A word is 32 bits: one float, two 16-bit integers or four 8-bit ones. A step multiplies one word of each
// of TILE_ROWS rows by one word of each of PANEL columns, and adds the results to as many sums.
#pragma once
#include "kernels.h"
#include "simd.h"

enum { LINE_WORDS = 16, LINE_BYTES = 64 };  // a cache line
enum { LONGEST_RUN = 256 };

// Only the sums of the arithmetic in use exist once it is compiled, and they take most of the registers.
typedef struct {
    Floats float32[TILE_ROWS][TILE_VECTORS];
    Unsigned int16[TILE_ROWS][TILE_VECTORS];
    Sums8 int8[TILE_ROWS][TILE_VECTORS];
} Tile;

// A band is the columns of the tiles that are abreast. Weights are packed as [band][run], each a RunHeader
// and then the run's words, as [step][column].
enum { BAND = TILES_ABREAST * PANEL };
typedef struct {
    float scales[BAND];
    int32_t first_sums[BAND];  // with INT8_OFFSET, the opposite of what the offset will add
} RunHeader;

// Inputs are packed as [run][tile], each its rows' scales and then its words, as [line][row][LINE_WORDS].
// So a product reads both operands from front to back.
typedef struct {
    float scales[LINE_WORDS];  // only the first TILE_ROWS; the rest keeps the lines aligned
} TileHeader;

INLINE float *at(Matrix matrix, size_t row, size_t column) {
    return matrix.values + column / PANEL * matrix.panel_stride + row * PANEL + column % PANEL;
}
INLINE Matrix from(Matrix matrix, size_t row, size_t column) {
    matrix.values = at(matrix, row, column);
    return matrix;
}

INLINE size_t run_size(int words) { return sizeof(RunHeader) + (size_t)words * BAND * 4; }
INLINE size_t tile_size(int words) { return sizeof(TileHeader) + (size_t)words * TILE_ROWS * 4; }

#define FOR_EACH_OF(count, i) UNROLLED for (int i = 0; i < (int)(count); i++)
#define FOR_EACH_TILE(t) UNROLLED for (int t = 0; t < TILES_ABREAST; t++)
#define FOR_EACH_VECTOR(v) UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
#define FOR_EACH_SUM(row, v) UNROLLED for (int row = 0; row < TILE_ROWS; row++) FOR_EACH_VECTOR(v)

// Where multiplying and adding are two instructions, a row is faster with all its multiplications first.
#ifdef DOT_PRODUCT
#define ADD_PRODUCTS(sums, dot, x, w) FOR_EACH_VECTOR(v) sums[v] = dot(sums[v], x, w[v])
#else
#define ADD_PRODUCTS(sums, dot, x, w)                              \
    __typeof__(*sums) products[TILE_VECTORS] = {0};                \
    FOR_EACH_VECTOR(v) products[v] = dot(products[v], x, w[v]);    \
    FOR_EACH_VECTOR(v) PIN(products[v]);                           \
    FOR_EACH_VECTOR(v) sums[v] += products[v]
#endif

// Unpinned, compilers regroup the additions of many steps, and run out of registers.
INLINE void add_to_row(Tile *tile, Arithmetic arithmetic, int row, Ints x, const Ints *w) {
    if (arithmetic == FLOAT32) {
        FOR_EACH_VECTOR(v)
            tile->float32[row][v] = multiply_add((Floats)x, (Floats)w[v], tile->float32[row][v]);
        FOR_EACH_VECTOR(v) PIN(tile->float32[row][v]);
        PIN(x);  // so that no sum moves into its register, and has to be moved back
    } else if (arithmetic == INT16) {
        ADD_PRODUCTS(tile->int16[row], dot16, x, w);
        FOR_EACH_VECTOR(v) PIN(tile->int16[row][v]);
    } else {
        ADD_PRODUCTS(tile->int8[row], dot8, x, w);
        FOR_EACH_VECTOR(v) PIN(tile->int8[row][v]);
    }
}

// The rows' words are a line apart, and those of all the tiles' columns next to each other.
INLINE void step(Tile *tiles, Arithmetic arithmetic, const int32_t *rows, const int32_t *columns) {
    Ints w[TILES_ABREAST][TILE_VECTORS];
    FOR_EACH_TILE(t) {
        FOR_EACH_VECTOR(v) w[t][v] = (Ints)load(columns + t * PANEL + v * LANES);
        FOR_EACH_VECTOR(v) PIN(w[t][v]);  // or it may be loaded again for each row
    }
    FOR_EACH_OF(TILE_ROWS, row) {
        int32_t word;
        memcpy(&word, rows + row * LINE_WORDS, sizeof word);
        Ints x = word + (Ints){0};
        FOR_EACH_TILE(t) add_to_row(tiles + t, arithmetic, row, x, w[t]);
    }
    FOR_EACH_TILE(t) FOR_EACH_VECTOR(v) PIN(w[t][v]);
}
