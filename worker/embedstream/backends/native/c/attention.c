// One head of one text, in float32, for a few vectors of queries at a time. So memory grows with the text's
// length, and not with its square.
//
// Each query has a lane to itself. Softmax then needs nothing from other lanes, and keys and values are read
// where they lie, a number at a time.
#include <math.h>
#include <stdbool.h>

#include "tile.h"

enum { MOST_VECTORS = 3, ROWS = REGISTERS / 4 };  // the sums take three quarters of the registers
typedef Floats Sums[ROWS][MOST_VECTORS];
#define FOR_EACH_IN_SUMS(row, v) FOR_EACH_OF(ROWS, row) FOR_EACH_OF(vectors, v)
_Static_assert(ROWS - 1 <= SPARE_ROWS, "the last keys would be read from past the matrix");

// The queries that are worked on together.
typedef struct {
    int vectors;
    Floats *channels;  // [channel][vectors]: the queries, and later their weighted sums of the values
    Floats *scores;    // [key][vectors], and later the weights
    Floats *totals;    // [vectors], of the weights
} Group;

size_t attention_scratch_size(int length, int head_size) {
    return sizeof(Floats) * MOST_VECTORS * ((size_t)1 + head_size + round_up(length, ROWS));
}

INLINE void transpose(Floats square[LANES]) {
    UNROLLED for (int sorted = 1; sorted < LANES; sorted *= 2) {
        Floats zipped[LANES];
        FOR_EACH_OF(LANES / 2, i) zip(square[i], square[i + LANES / 2], zipped + 2 * i);
        FOR_EACH_OF(LANES, i) square[i] = zipped[i];
    }
}

// Spare lanes get copies of the last row.
INLINE void read_queries(Group group, Matrix queries, int rows, int head_size) {
    for (int v = 0; v < group.vectors; v++) {
        for (int first = 0; first < head_size; first += LANES) {
            Floats square[LANES];
            FOR_EACH_OF(LANES, i) square[i] = load(at(queries, lesser(v * LANES + i, rows - 1), first));
            transpose(square);
            FOR_EACH_OF(LANES, i) group.channels[(first + i) * group.vectors + v] = square[i];
        }
    }
}

INLINE void write_means(Group group, int rows, int head_size, Matrix y) {
    for (int v = 0; v < group.vectors; v++) {
        Floats square[LANES], factor = 1 / group.totals[v];
        for (int first = 0; first < head_size; first += LANES) {
            FOR_EACH_OF(LANES, i) square[i] = group.channels[(first + i) * group.vectors + v] * factor;
            transpose(square);
            FOR_EACH_OF(LANES, i) if (v * LANES + i < rows) store(at(y, v * LANES + i, first), square[i]);
        }
    }
}

// Adds to each row of sums `x` times that row's number. The numbers are `stride` apart.
// Loops around it are not unrolled: compilers then regroup the steps, and run out of registers.
INLINE void add_products(Sums sums, int vectors, const Floats *x, const float *numbers, int stride) {
    Floats held[MOST_VECTORS];
    FOR_EACH_OF(vectors, v) held[v] = x[v];
    FOR_EACH_OF(vectors, v) PIN(held[v]);  // or it may be loaded again for each row
    FOR_EACH_OF(ROWS, row) {
        Floats number = splat(numbers[row * stride]);
        FOR_EACH_OF(vectors, v) sums[row][v] = multiply_add(number, held[v], sums[row][v]);
    }
}

// ROWS rows of the head after that of `qkv`. There may be none, but a fetch from any address is harmless.
INLINE void fetch_next_head(Matrix qkv, int head_size) {
    size_t panels = 3 * head_size / PANEL;
    for (size_t panel = panels; panel < 2 * panels; panel++) {
        uintptr_t rows = (uintptr_t)qkv.values + sizeof(float) * panel * qkv.panel_stride;
        FOR_EACH_OF(ROWS * PANEL / LINE_WORDS, i) __builtin_prefetch((void *)(rows + i * LINE_BYTES), 0, 2);
    }
}

// The last keys run on into whatever follows the text, and their scores go unused.
INLINE void score(Group group, Matrix qkv, int length, int head_size, const float *bias, bool fetches) {
    int vectors = group.vectors;
    Matrix keys = from(qkv, 0, head_size);
    for (int key = 0; key < length; key += ROWS, group.scores += ROWS * vectors) {
        if (fetches) fetch_next_head(from(qkv, key, 0), head_size);
        Sums sums = {0};
        if (bias) FOR_EACH_IN_SUMS(row, v) sums[row][v] = load(bias + v * LANES - key - row);
        const float *numbers = at(keys, key, 0);
        const Floats *channel = group.channels, *end = channel + head_size * vectors;
        do {
            const float *panel_end = numbers + PANEL;
            do {
                add_products(sums, vectors, channel, numbers, PANEL);
                channel += vectors;
            } while (++numbers < panel_end);
            numbers += keys.panel_stride - PANEL;
        } while (channel < end);
        FOR_EACH_IN_SUMS(row, v) group.scores[row * vectors + v] = sums[row][v];
    }
}

// Softmax, less its division.
INLINE void weigh(Group group, int length) {
    int vectors = group.vectors;
    Floats peaks[MOST_VECTORS], totals[MOST_VECTORS] = {0}, *end = group.scores + (size_t)length * vectors;
    FOR_EACH_OF(vectors, v) peaks[v] = splat(-INFINITY);
    for (Floats *key = group.scores; key < end; key += vectors)
        FOR_EACH_OF(vectors, v) peaks[v] = maximum(peaks[v], key[v]);
    for (Floats *key = group.scores; key < end; key += vectors)
        FOR_EACH_OF(vectors, v) totals[v] += key[v] = power_of_two(key[v] - peaks[v]);
    FOR_EACH_OF(vectors, v) group.totals[v] = totals[v];
}

INLINE void mix(Group group, Matrix values, int length, int head_size) {
    int vectors = group.vectors;
    for (int channel = 0; channel < head_size; channel += ROWS, group.channels += ROWS * vectors) {
        Sums sums = {0};
        const float *numbers = at(values, 0, channel);
        const Floats *key = group.scores, *end = key + (size_t)length * vectors;
        do {
            add_products(sums, vectors, key, numbers, 1);
            numbers += PANEL;
        } while ((key += vectors) < end);
        FOR_EACH_IN_SUMS(row, v) group.channels[row * vectors + v] = sums[row][v];
    }
}

// Each count of vectors is compiled by itself, so that the sums stay in registers.
INLINE void attend_with(int vectors, Group group, Matrix qkv, int length, int head_size, const float *bias,
                        bool fetches) {
    group.vectors = vectors;
    score(group, qkv, length, head_size, bias, fetches);
    weigh(group, length);
    mix(group, from(qkv, 0, 2 * head_size), length, head_size);
}

// `qkv` starts with the head's query, key and value columns, and has SPARE_ROWS after the text's.
// `scratch` starts on a cache line.
// `bias` is NULL, or points at distance 0 and reaches PANEL further than the text in both directions.
void attend(Matrix qkv, int length, int head_size, const float *bias, void *scratch, Matrix y) {
    Group group = {.totals = scratch, .channels = (Floats *)scratch + MOST_VECTORS};
    group.scores = group.channels + (size_t)head_size * MOST_VECTORS;
    for (int first = 0; first < length; first += group.vectors * LANES) {
        int rows = length - first, left = round_up(rows, LANES) / LANES;
        // The last four go as two and two: one alone has too few sums to keep the core busy.
        group.vectors = left == 4 ? 2 : lesser(left, MOST_VECTORS);
        const float *shifted = bias ? bias + first : NULL;
        read_queries(group, from(qkv, first, 0), rows, head_size);
        if (group.vectors == 1) attend_with(1, group, qkv, length, head_size, shifted, first == 0);
        if (group.vectors == 2) attend_with(2, group, qkv, length, head_size, shifted, first == 0);
        if (group.vectors == 3) attend_with(3, group, qkv, length, head_size, shifted, first == 0);
        write_means(group, rows, head_size, from(y, first, 0));
    }
}
