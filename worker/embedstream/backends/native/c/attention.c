// Attention for one head of one text, softmax(Q K^T + bias) V. The result replaces Q.
//
// We process a small block of queries against a small block of keys at a time, and skip the keys that no
// query of the block can reach. The scores therefore stay in the L1 cache, however long the text is. As in
// FlashAttention, softmax keeps each query's largest score so far, and rescales its sums when that grows.
//
// In this file, a "vector" is a SIMD vector, and a "channel" is one of a head's dimensions. A block of
// queries is transposed as it is read, so that a vector holds the same channel of ELEMENTS different queries.
// Each query then stays in its own SIMD element, and softmax needs no reduction across elements. Keys and
// values are broadcast one word at a time. In float32 they are read in place. In int16, the two matmuls run
// on quantized operands (see attention_int16.h), but softmax still runs in float32.
#include <float.h>
#include <math.h>

#include "attention_int16.h"

enum { MAX_VECTORS = 3, ROWS = REGISTERS / 4 };  // the sums take three quarters of the registers
// In int16, the integer sums are converted to floats once they are complete.
typedef struct {
    Floats floats[ROWS][MAX_VECTORS];
    Unsigned int16[ROWS][MAX_VECTORS];
} Sums;
#define FOR_EACH_IN_SUMS(row, v) FOR_EACH_OF(ROWS, row) FOR_EACH_OF(vectors, v)
_Static_assert(ROWS - 1 <= SPARE_ROWS, "the last keys would be read from past the matrix");

// The queries that are processed together: `vectors` times ELEMENTS of them.
typedef struct {
    Dtype dtype;
    int vectors, first;  // `first` is the first query's index in the text
    Floats *queries;     // [channel][vectors]
    Floats *outputs;     // [channel][vectors]: the weighted sums of the values
    Floats *scores;      // [key][vectors]: the scores of a block of keys, and later the softmax's numerators
    Floats *query_scales;  // [vectors], for int16
    int *prefetched_rows;  // how many rows of the next head have been prefetched
} QueryBlock;

// The state of the softmax, after some of the keys.
typedef struct {
    Floats maxima[MAX_VECTORS], totals[MAX_VECTORS];
    Floats rescales[MAX_VECTORS];  // the factors by which the latest block of keys shrinks the earlier sums
    Floats scales[MAX_VECTORS];    // in int16, the quantization scales of that block's numerators
} Softmax;

// `length` is that of the longest text.
size_t attention_scratch_size(int head_size, int length) {
    return sizeof(Floats) * MAX_VECTORS * (2 * (size_t)head_size + BLOCK_KEYS + 1) +
           sizeof(float) * quantized_head_floats(head_size, length);
}

// Transposes the queries into the block. Elements past the end of the text get copies of the last query.
INLINE void read_queries(QueryBlock block, Matrix queries, int rows, int head_size) {
    for (int v = 0; v < block.vectors; v++) {
        for (int first = 0; first < head_size; first += ELEMENTS) {
            Floats square[ELEMENTS];
            FOR_EACH_OF(ELEMENTS, i)
                square[i] = load(at(queries, min_int(v * ELEMENTS + i, rows - 1), first));
            transpose(square);
            FOR_EACH_OF(ELEMENTS, i) block.queries[(first + i) * block.vectors + v] = square[i];
        }
    }
}

// Quantizes the block's queries in place, and pairs their channels as quantize_keys does.
INLINE void quantize_queries(QueryBlock block, int head_size) {
    int vectors = block.vectors;
    Floats squares[MAX_VECTORS] = {0}, factors[MAX_VECTORS], *words = block.queries;
    for (Floats *channel = block.queries; channel < block.queries + head_size * vectors; channel += vectors)
        FOR_EACH_OF(vectors, v) squares[v] = multiply_add(channel[v], channel[v], squares[v]);
    FOR_EACH_OF(vectors, v) factors[v] = 1 / (block.query_scales[v] = int16_scales(squares[v]));
    for (int first = 0; first < head_size; first += 2 * ELEMENTS) {
        const Floats *low = block.queries + first * vectors, *high = low + ELEMENTS * vectors;
        for (int i = 0; i < ELEMENTS * vectors; i += vectors, words += vectors)
            FOR_EACH_OF(vectors, v) words[v] = quantize_pair(low[i + v], high[i + v], factors[v]);
    }
}

// Divides the weighted sums by the softmax's denominators, and transposes them back into rows of y.
// `value_scales` is NULL in float32.
INLINE void write_output(QueryBlock block, const Floats *totals, const float *value_scales, int rows,
                         int head_size, Matrix y) {
    for (int v = 0; v < block.vectors; v++) {
        Floats square[ELEMENTS], factor = 1 / totals[v];
        for (int first = 0; first < head_size; first += ELEMENTS) {
            FOR_EACH_OF(ELEMENTS, i) square[i] = block.outputs[(first + i) * block.vectors + v] * factor;
            transpose(square);
            Floats scales = value_scales ? load(value_scales + first) : splat(1);
            FOR_EACH_OF(ELEMENTS, i)
                if (v * ELEMENTS + i < rows) store(at(y, v * ELEMENTS + i, first), square[i] * scales);
        }
    }
}

// Adds x * scalars[row * stride] to each row of sums. In int16, the operands are words, although they are
// declared as floats. The loops that call this are not unrolled, because compilers
// would then regroup the steps and run out of registers.
INLINE void add_products(Dtype dtype, Sums *sums, int vectors, const Floats *x, const float *scalars,
                         int stride) {
    Floats held[MAX_VECTORS];
    FOR_EACH_OF(vectors, v) held[v] = x[v];
    FOR_EACH_OF(vectors, v) PIN(held[v]);  // otherwise it may be reloaded for each row
    FOR_EACH_OF(ROWS, row) {
        int32_t word;
        memcpy(&word, scalars + row * stride, sizeof word);
        Ints scalar = word + (Ints){0};
        FOR_EACH_OF(vectors, v) {
            if (dtype == INT16) {
                sums->int16[row][v] = dot16(sums->int16[row][v], scalar, (Ints)held[v]);
                PIN(sums->int16[row][v]);
            } else {
                sums->floats[row][v] = multiply_add((Floats)scalar, held[v], sums->floats[row][v]);
                PIN(sums->floats[row][v]);
            }
        }
    }
}

INLINE Floats dequantize(Unsigned sums, Floats scales) {
    return __builtin_convertvector((Ints)sums, Floats) * scales;
}

// Prefetches the next few rows of the head that follows this one. A batch's queries, keys and values rarely
// stay in the cache until attention reads them. A CPU drops prefetches that come in a large burst, so both
// matmuls call this function once for each block of sums. If it were inlined, GCC 12 would no longer keep
// the sums in registers.
__attribute__((noinline)) static void prefetch_next_head(const Head *head, int *prefetched_rows) {
    enum { PREFETCH_ROWS = 2 };
    int row = *prefetched_rows;
    if (row >= head->length) return;
    *prefetched_rows = row + PREFETCH_ROWS;
    const Matrix matrices[] = {head->queries, head->keys, head->values};
    // The last head has no successor, but a prefetch from any address is harmless.
    for (size_t panels = head->size / PANEL, panel = panels; panel < 2 * panels; panel++) {
        FOR_EACH_OF(3, m) {
            size_t offset = sizeof(float) * (panel * matrices[m].panel_stride + (size_t)row * PANEL);
            FOR_EACH_OF(PREFETCH_ROWS * PANEL / LINE_WORDS, i)
                __builtin_prefetch((void *)((uintptr_t)matrices[m].values + offset + i * LINE_BYTES));
        }
    }
}

// Computes Q K^T + bias, for ROWS keys at a time. The last iteration may read rows past the end of the text,
// whose scores are never used.
INLINE void compute_scores(QueryBlock block, const Head *head, const QuantizedHead *quantized, Range keys) {
    int vectors = block.vectors, words = PANEL / block.dtype;  // in a key's row of a panel
    Matrix matrix = block.dtype == INT16 ? quantized->keys : head->keys;
    for (int key = keys.first; key < keys.end; key += ROWS, block.scores += ROWS * vectors) {
        prefetch_next_head(head, block.prefetched_rows);
        Sums sums = {0};
        const float *scalars = matrix.values + (size_t)key * words;
        const Floats *channel = block.queries, *end = channel + head->size / block.dtype * vectors;
        do {
            const float *panel_end = scalars + words;
            do {
                add_products(block.dtype, &sums, vectors, channel, scalars, words);
                channel += vectors;
            } while (++scalars < panel_end);
            scalars += matrix.panel_stride - words;
        } while (channel < end);
        if (block.dtype == INT16)
            FOR_EACH_IN_SUMS(row, v)
                sums.floats[row][v] =
                    dequantize(sums.int16[row][v], block.query_scales[v]) * quantized->key_scales[key + row];
        if (head->bias)
            FOR_EACH_IN_SUMS(row, v)
                sums.floats[row][v] += load(head->bias + block.first + v * ELEMENTS - key - row);
        FOR_EACH_IN_SUMS(row, v) block.scores[row * vectors + v] = sums.floats[row][v];
    }
}

// Sets a score to -infinity if its key is out of its query's reach.
INLINE void mask_scores(QueryBlock block, Reach reach, Range keys) {
    static const int32_t counting[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    int vectors = block.vectors, last = block.first + vectors * ELEMENTS - 1;
    if (last - keys.first <= reach.left && keys.end - 1 - block.first <= reach.right) return;
    for (int key = keys.first; key < keys.end; key++, block.scores += vectors) {
        FOR_EACH_OF(vectors, v) {
            Ints distances = (Ints)load(counting) + (block.first + v * ELEMENTS - key);  // query minus key
            Ints masked = ((reach.left - distances) | (reach.right + distances)) >> 31;
            block.scores[v] = (Floats)(((Ints)block.scores[v] & ~masked) | ((Ints)splat(-INFINITY) & masked));
        }
    }
}

// Turns the scores into the numerators of a softmax in base 2. write_output divides by the totals.
INLINE void update_softmax(Softmax *softmax, QueryBlock block, int keys) {
    int vectors = block.vectors;
    Floats maxima[MAX_VECTORS], totals[MAX_VECTORS] = {0}, *end = block.scores + keys * vectors;
    Floats squares[MAX_VECTORS];
    // The squares start above 0, so that adding the square of a tiny numerator gives no slow subnormal
    // number.
    FOR_EACH_OF(vectors, v) maxima[v] = softmax->maxima[v], squares[v] = splat(1e-20f);
    for (Floats *key = block.scores; key < end; key += vectors)
        FOR_EACH_OF(vectors, v) maxima[v] = maximum(maxima[v], key[v]);
    for (Floats *key = block.scores; key < end; key += vectors) {
        FOR_EACH_OF(vectors, v) {
            totals[v] += key[v] = fast_exp2(key[v] - maxima[v]);
            if (block.dtype == INT16) squares[v] = multiply_add(key[v], key[v], squares[v]);
        }
    }
    FOR_EACH_OF(vectors, v) {
        softmax->rescales[v] = fast_exp2(softmax->maxima[v] - maxima[v]);
        softmax->totals[v] = multiply_add(softmax->totals[v], softmax->rescales[v], totals[v]);
        softmax->maxima[v] = maxima[v];
        if (block.dtype == INT16) softmax->scales[v] = int16_scales(squares[v]);
    }
}

// Quantizes the numerators in place. A word holds the numerators of two consecutive keys.
INLINE void quantize_numerators(QueryBlock block, const Softmax *softmax, int keys) {
    int vectors = block.vectors;
    Floats factors[MAX_VECTORS], *words = block.scores, *end = block.scores + keys * vectors;
    FOR_EACH_OF(vectors, v) factors[v] = 1 / softmax->scales[v];
    if (keys % 2) FOR_EACH_OF(vectors, v) end[v] = splat(0);
    for (Floats *key = block.scores; key < end; key += 2 * vectors, words += vectors)
        FOR_EACH_OF(vectors, v) words[v] = quantize_pair(key[v], key[vectors + v], factors[v]);
}

// Sums the values, weighted by the softmax's numerators.
INLINE void sum_values(QueryBlock block, const Head *head, Matrix values, Range keys, const Softmax *softmax,
                       bool is_first_block) {
    int vectors = block.vectors, words = (keys.end - keys.first + block.dtype - 1) / block.dtype;
    for (int channel = 0; channel < head->size; channel += ROWS, block.outputs += ROWS * vectors) {
        prefetch_next_head(head, block.prefetched_rows);
        Sums sums = {0};
        const float *scalars = at(values, keys.first / block.dtype, channel);
        const Floats *key = block.scores, *end = key + words * vectors;
        do {
            add_products(block.dtype, &sums, vectors, key, scalars, 1);
            scalars += PANEL;
        } while ((key += vectors) < end);
        HIDE_ADDRESS(softmax);  // otherwise its vectors would occupy registers during the loop
        if (block.dtype == INT16)
            FOR_EACH_IN_SUMS(row, v) sums.floats[row][v] = dequantize(sums.int16[row][v], softmax->scales[v]);
        if (!is_first_block)
            FOR_EACH_IN_SUMS(row, v)
                sums.floats[row][v] =
                    multiply_add(block.outputs[row * vectors + v], softmax->rescales[v], sums.floats[row][v]);
        FOR_EACH_IN_SUMS(row, v) block.outputs[row * vectors + v] = sums.floats[row][v];
    }
}

// This is compiled separately for each constant dtype and number of `vectors`, so that the sums stay in
// registers.
INLINE void attend_block_as(Dtype dtype, int vectors, QueryBlock block, int rows, const Head *head,
                            const QuantizedHead *quantized, Softmax *softmax) {
    block.dtype = dtype, block.vectors = vectors;
    if (dtype == INT16) quantize_queries(block, head->size);
    int start = max_int(block.first - head->reach.left, 0) / dtype * dtype;  // at the start of a word
    int end = block.first + rows + min_int(head->reach.right, head->length - block.first - rows);
    // The values' scales are for blocks that end at multiples of BLOCK_KEYS.
    for (Range keys = {start, start}; keys.end < end;) {
        keys = (Range){keys.end, min_int(round_up(keys.end + 1, BLOCK_KEYS), end)};
        compute_scores(block, head, quantized, keys);
        mask_scores(block, head->reach, keys);
        update_softmax(softmax, block, keys.end - keys.first);
        if (dtype == INT16) quantize_numerators(block, softmax, keys.end - keys.first);
        Matrix values = dtype == INT16 ? quantized->values : head->values;
        sum_values(block, head, values, keys, softmax, keys.first == start);
    }
}

INLINE void attend_block(Dtype dtype, QueryBlock block, int rows, const Head *head,
                         const QuantizedHead *quantized, Softmax *softmax) {
    if (block.vectors == 1) attend_block_as(dtype, 1, block, rows, head, quantized, softmax);
    if (block.vectors == 2) attend_block_as(dtype, 2, block, rows, head, quantized, softmax);
    if (block.vectors == 3) attend_block_as(dtype, 3, block, rows, head, quantized, softmax);
}

// Replaces the given range of the queries with their results. `scratch` is aligned to a cache line.
void attention(Dtype dtype, const Head *head, Range queries, void *scratch) {
    int prefetched_rows = 0;
    QueryBlock block = {.first = queries.first, .queries = scratch, .prefetched_rows = &prefetched_rows};
    block.outputs = block.queries + head->size * MAX_VECTORS;
    block.scores = block.outputs + head->size * MAX_VECTORS;
    block.query_scales = block.scores + BLOCK_KEYS * MAX_VECTORS;
    QuantizedHead quantized = {0};
    if (dtype == INT16) quantized = quantize_head(head, (float *)(block.query_scales + MAX_VECTORS));
    for (; block.first < queries.end; block.first += block.vectors * ELEMENTS) {
        int left = round_up(queries.end - block.first, ELEMENTS) / ELEMENTS;
        // Split the last four vectors as 2 + 2, not 3 + 1: one vector has too few sums to keep the core busy.
        block.vectors = left == 4 ? 2 : min_int(left, MAX_VECTORS);
        int rows = min_int(block.vectors * ELEMENTS, queries.end - block.first);
        Matrix own_rows = submatrix(head->queries, block.first, 0);
        // The maxima start finite, since a query may reach no key of the first block.
        Softmax softmax;
        FOR_EACH_OF(MAX_VECTORS, v) softmax.maxima[v] = splat(-FLT_MAX), softmax.totals[v] = splat(0);
        read_queries(block, own_rows, rows, head->size);
        if (dtype == INT16) attend_block(INT16, block, rows, head, &quantized, &softmax);
        else attend_block(FLOAT32, block, rows, head, &quantized, &softmax);
        write_output(block, softmax.totals, quantized.value_scales, rows, head->size, own_rows);
    }
}
