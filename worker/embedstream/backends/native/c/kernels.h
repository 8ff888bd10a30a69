// What the kernels offer one another, and Python. kernels.py declares the same structures.
//
// Nothing here checks its arguments: Python has. No kernel lets one token's row reach another's, but for
// attention within a text, and none orders its sums by a row's place. So a text gets the same bits in any
// batch and on any number of threads.
#pragma once
#include <stddef.h>
#include <stdint.h>

// Python pads every width with zeros to a multiple of this, and a head to a multiple of PANEL.
#define WIDTH_UNIT 64

// Attention reads up to this many rows past a text's last.
#define SPARE_ROWS 7

// Each is named by how many of its numbers fit in a 32-bit word.
typedef enum { FLOAT32 = 1, INT16 = 2, INT8 = 4 } Arithmetic;

// What a product does with its sums.
typedef enum { STORE, ADD_TO_OUTPUT, GELU, GELU_TANH, RELU } Finish;

// Floats, a row for each token, as [panel of columns][row][PANEL]. Each kernel then reads and writes from
// front to back. A panel has room for whole tiles of rows.
typedef struct {
    float *values;
    size_t panel_stride;
} Matrix;

typedef struct {
    Arithmetic arithmetic;
    int run;  // how many inputs share a scale; a multiple of LINE_WORDS words, and at most LONGEST_RUN
    int inputs, outputs;
    const float *balance;  // [inputs]: each input is multiplied by this, and its weights were divided by it
    const float *bias;     // [outputs]
    void *weights;         // as pack_weights leaves them
} Linear;

typedef struct {
    const float *gain, *bias;  // [width], padded with zeros
    int width;                 // without its padding
    float epsilon;
} Norm;

typedef struct {
    Linear qkv;  // its queries come scaled, so that a score is a power of 2 and needs no other factor
    Linear out, up, down;
    Norm after_attention, after_feed_forward;
} Layer;

typedef struct {
    const float *words, *positions;  // [ids][width] and [positions][width], without padding
    Norm after_embedding;
    const Layer *layers;
    int depth, heads, head_size;
    Finish activation;
    // NULL, or [heads][2 * reach]: what is added to the score of a query `i` after its key is at reach + i.
    const float *distance_bias;
    int reach;
} EncoderWeights;

// rounding.c
size_t packed_weights_size(const Linear *linear);
void pack_weights(const Linear *linear, const float *weights);
size_t packed_inputs_size(int rows, int inputs);
void *pack_inputs(const Linear *linear, Matrix x, int rows, void *packed);

// product.c
void multiply(const Linear *linear, const void *packed, int rows, Finish finish, Matrix y);

// attention.c
size_t attention_scratch_size(int length, int head_size);
void attend(Matrix qkv, int length, int head_size, const float *bias, void *scratch, Matrix y);

// norm.c
void normalize(const Norm *norm, Matrix x, int rows);

// encoder.c
int encode(const EncoderWeights *encoder, const int32_t *ids, const int32_t *positions, const int32_t *starts,
           int texts, int cores, float *hidden);
