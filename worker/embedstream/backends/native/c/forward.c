// The forward pass over a batch of unpadded texts, on the calling thread and on any idle cores.
//
// A pass is a numbered list of tasks, in stages of two alternating kinds:
// - In a row stage, each task works on one block of rows (tokens). It runs all the steps between two layers'
//   attention: the output projection, the MLP, the norms, and the next layer's QKV projection and RoPE.
// - In an attention stage, each task is one head of one text.
//
// The tasks of a stage are independent. A thread claims the next task by incrementing `next_task`, but only
// once `done_tasks` shows that all earlier stages are complete. No thread keeps any state from one task to
// the next, so threads can join and leave a pass between any two tasks.
//
// That is how idle cores join in. Under load, every core has a lane (an inference thread) that runs a pass of
// its own. `busy_threads` counts the threads in all passes. Once in each layer, the thread that owns a pass
// starts helper threads while that count is below the number of cores. When another lane begins a pass and
// the count exceeds the cores, helpers leave after their current task. So on an idle worker one long text can
// use every core, while a busy worker runs no helpers.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "tile.h"

#ifndef TIMED  // benchmarks/instrumented.c defines it, to time each kernel
#define TIMED(kernel, call) call
#endif

// A block of rows should fit in a core's L2 cache.
enum { MAX_BLOCK_ROWS = 144, MIN_ROWS_PER_THREAD = 18, MAX_HELPERS = 63 };

// With fewer queries than this, quantizing a head's keys and values takes more time than int16 saves.
enum { MIN_INT16_QUERIES = 17 };

// Python reads these properties of the instruction set.
const int panel = PANEL, tile_rows = TILE_ROWS, width_unit = WIDTH_UNIT, int16_is_faster = INT16_IS_FASTER;
const int int8_sum_bits = INT8_SUM_BITS;

static atomic_int busy_threads;  // owners and helpers, in all passes of this process

typedef struct {
    const Transformer *model;
    const Batch *batch;
    int tokens, cores, blocks;
    Matrix x;    // the hidden states
    Matrix qkv;  // the queries, keys and values; attention replaces the queries with its result
    atomic_long next_task, done_tasks;
    struct Helper {
        pthread_t thread;
        void *pass;
        bool started;
        atomic_bool exited;
    } helpers[MAX_HELPERS];
} Pass;

// Working memory, of which each thread has its own.
typedef struct {
    void *packed, *packed_inner, *attention;
    Matrix inner, normalized;
} Scratch;

static void *allocate(size_t size) { return aligned_alloc(64, (size + 63) / 64 * 64); }

// A matrix is stored as panels of PANEL consecutive columns (see tile.h).
// We allocate an odd number of rows for each panel. If the panels were a large power of two bytes apart, the
// same row of every panel would map to the same few cache sets, and the panels would evict each other.
static Matrix allocate_matrix(int rows, size_t columns) {
    size_t capacity = (round_up(rows, TILE_ROWS) + SPARE_ROWS) | 1;
    return (Matrix){allocate(sizeof(float) * capacity * columns), capacity * PANEL};
}

static void free_scratch(Scratch *scratch) {
    free(scratch->packed);
    free(scratch->packed_inner);
    free(scratch->attention);
    free(scratch->inner.values);
    free(scratch->normalized.values);
}

static bool make_scratch(const Pass *pass, Scratch *scratch) {
    const Transformer *model = pass->model;
    const Layer *layer = model->layers;
    int width = layer->qkv.inputs;
    scratch->packed = allocate(packed_inputs_size(MAX_BLOCK_ROWS, max_int(width, layer->out.inputs)));
    scratch->packed_inner = allocate(packed_inputs_size(MAX_BLOCK_ROWS, layer->down.inputs));
    scratch->attention = allocate(attention_scratch_size(model->head_size, pass->tokens));
    scratch->inner = allocate_matrix(MAX_BLOCK_ROWS, 2 * MAX_GROUP_SIZE);
    scratch->normalized = allocate_matrix(MAX_BLOCK_ROWS, width);
    if (!scratch->normalized.values) return false;
    // A norm writes only the panels that hold some of the hidden size, but a matmul reads the padding too.
    for (int column = round_up(model->width, PANEL); column < width; column += PANEL)
        memset(at(scratch->normalized, 0, column), 0, sizeof(float) * scratch->normalized.panel_stride);
    return scratch->packed && scratch->packed_inner && scratch->attention && scratch->inner.values;
}

// Applies the norm if the model has it, and returns the matrix that holds the result: y if so, and otherwise
// x.
static Matrix apply_norm(const Norm *norm, Matrix x, int rows, Matrix y) {
    if (!norm->gain) return x;
    TIMED(NORMS, normalize(norm, x, rows, y));
    return y;
}

static void add_matrix(Matrix x, Matrix addend, int rows, int columns) {
    for (int column = 0; column < columns; column += PANEL) {
        float *sums = at(x, 0, column), *values = at(addend, 0, column);
        for (int i = 0; i < rows * PANEL; i += ELEMENTS) store(sums + i, load(sums + i) + load(values + i));
    }
}

// Runs the last matmul of attention or of the MLP, and adds its result to x.
static void add_residual(const Linear *linear, const void *packed, const ResidualNorms *norms, Matrix x,
                         int rows, Scratch *scratch) {
    Range outputs = {0, linear->outputs};
    if (norms->on_output.gain) {
        Matrix output = scratch->normalized;
        TIMED(MATMUL, matmul(linear, packed, rows, outputs, false, output));
        add_matrix(x, apply_norm(&norms->on_output, output, rows, output), rows, linear->outputs);
    } else {
        TIMED(MATMUL, matmul(linear, packed, rows, outputs, true, x));
    }
    apply_norm(&norms->on_sum, x, rows, x);
}

static void pack_inputs(const Linear *linear, Matrix x, int rows, Scratch *scratch) {
    TIMED(QUANTIZE, quantize_inputs(linear, x, rows, (Range){0, linear->inputs}, scratch->packed));
}

// The `up` matmul writes wide activations in float32, which would crowd the cache if we held them all at
// once. So we compute only about one quantization group of their columns at a time, and quantize those
// columns for the `down` matmul before we compute the next.
static void run_mlp(const Layer *layer, Activation activation, Matrix x, int rows, Scratch *scratch) {
    const Linear *up = &layer->up, *down = &layer->down;
    // `ratio` is 2 if the MLP has a gate, and otherwise 1.
    int ratio = up->outputs / down->inputs, step = round_up(down->group_size, WIDTH_UNIT);
    pack_inputs(up, apply_norm(&layer->mlp_norms.on_input, x, rows, scratch->normalized), rows, scratch);
    for (int first = 0; first < down->inputs; first += step) {
        Range inner = {first, min_int(first + step, down->inputs)};
        Range outputs = {ratio * first, ratio * inner.end};
        TIMED(MATMUL, matmul(up, scratch->packed, rows, outputs, false, scratch->inner));
        TIMED(ACTIVATION, activate(activation, ratio == 2, scratch->inner, rows, inner.end - first));
        TIMED(QUANTIZE, quantize_inputs(down, scratch->inner, rows, inner, scratch->packed_inner));
    }
    add_residual(down, scratch->packed_inner, &layer->mlp_norms, x, rows, scratch);
}

// Runs the part of a layer that follows attention, for `rows` tokens from the token `first`.
static void finish_layer(const Pass *pass, const Layer *layer, int first, int rows, Scratch *scratch) {
    Matrix x = submatrix(pass->x, first, 0);
    pack_inputs(&layer->out, submatrix(pass->qkv, first, 0), rows, scratch);
    add_residual(&layer->out, scratch->packed, &layer->attention_norms, x, rows, scratch);
    run_mlp(layer, pass->model->activation, x, rows, scratch);
}

// Computes a range of the columns of qkv. The range may be empty.
static void project_qkv(const Layer *layer, Range outputs, Matrix qkv, int rows, Scratch *scratch) {
    Matrix y = submatrix(qkv, 0, outputs.first);
    TIMED(MATMUL, matmul(&layer->qkv, scratch->packed, rows, outputs, false, y));
}

// Runs the part of a layer that precedes attention, for `rows` tokens from the token `first`.
static void start_layer(const Pass *pass, const Layer *layer, int first, int rows, Scratch *scratch) {
    const Transformer *model = pass->model;
    Matrix x = submatrix(pass->x, first, 0), qkv = submatrix(pass->qkv, first, 0);
    pack_inputs(&layer->qkv, apply_norm(&layer->attention_norms.on_input, x, rows, scratch->normalized), rows,
                scratch);
    // We compute one head's queries or keys at a time, so that they are still cached for their norm and RoPE.
    Range outputs = {0, 0};
    for (int index = 0; index < model->n_heads + model->n_kv_heads; index++) {
        int size = model->head_size, key_index = index - model->n_heads;
        int column = key_index < 0 ? index * size : layer->out.inputs + key_index * size;
        outputs = (Range){outputs.end, round_up(column + size, WIDTH_UNIT)};
        project_qkv(layer, outputs, qkv, rows, scratch);
        Matrix head = submatrix(qkv, 0, column);
        apply_norm(key_index < 0 ? &layer->query_norm : &layer->key_norm, head, rows, head);
        if (layer->rope < 0) continue;
        const Batch *batch = pass->batch;
        TIMED(NORMS, rope(batch->rope_tables[layer->rope], batch->positions + first, head, rows, size));
    }
    project_qkv(layer, (Range){outputs.end, layer->qkv.outputs}, qkv, rows, scratch);
}

// Adds `scale` times `width` consecutive values to one row of x.
static void add_to_row_of(Matrix x, int row, const float *values, float scale, int width) {
    int i = 0;
    for (; i + ELEMENTS <= width; i += ELEMENTS)
        store(at(x, row, i), load(at(x, row, i)) + load(values + i) * scale);
    for (; i < width; i++) *at(x, row, i) += values[i] * scale;
}

// Sets each row of x to the sum of its token's embeddings. The padding gets zeros.
static void read_embeddings(const Pass *pass, int first, int rows, Matrix x) {
    const Transformer *model = pass->model;
    size_t width = model->width;
    for (int column = 0; column < model->layers->qkv.inputs; column += PANEL)
        memset(at(x, 0, column), 0, sizeof(float) * round_up(rows, TILE_ROWS) * PANEL);
    for (int row = 0; row < rows; row++) {
        int token = first + row, position = pass->batch->positions[token];
        add_to_row_of(x, row, pass->batch->states + token * width, model->embedding_scale, width);
        if (model->token_type_embedding) add_to_row_of(x, row, model->token_type_embedding, 1, width);
        if (model->position_embeddings)
            add_to_row_of(x, row, model->position_embeddings + position * width, 1, width);
    }
}

// Applies the final norm to `rows` tokens from the token `first`, and writes them to the batch.
static void write_states(const Pass *pass, int first, int rows) {
    int width = pass->model->width;
    Matrix x = submatrix(pass->x, first, 0);
    apply_norm(&pass->model->final_norm, x, rows, x);
    float *state = pass->batch->states + (size_t)first * width;
    for (int row = 0; row < rows; row++, state += width) {
        int i = 0;
        for (; i + ELEMENTS <= width; i += ELEMENTS) store(state + i, load(at(x, row, i)));
        for (; i < width; i++) state[i] = *at(x, row, i);
    }
}

static void move_row(Matrix matrix, int from, int to, int columns) {
    for (int column = 0; column < columns; column += PANEL)
        memmove(at(matrix, to, column), at(matrix, from, column), sizeof(float) * PANEL);
}

// Finishes the last layer for only the pooled token of each text. Those tokens are first moved to the top
// rows.
static void finish_pooled_tokens(const Pass *pass, const Layer *layer, Scratch *scratch) {
    const Batch *batch = pass->batch;
    for (int text = 0; text < batch->texts; text++) {
        int token = batch->starts[text] + batch->pooled_tokens[text];
        move_row(pass->x, token, text, layer->qkv.inputs);
        move_row(pass->qkv, token, text, layer->out.inputs);
    }
    for (int first = 0; first < batch->texts; first += MAX_BLOCK_ROWS) {
        int rows = min_int(MAX_BLOCK_ROWS, batch->texts - first);
        finish_layer(pass, layer, first, rows, scratch);
        write_states(pass, first, rows);
    }
}

// Runs everything between the attention of layer `layer_index` - 1 and the attention of layer `layer_index`.
static void run_block(const Pass *pass, int layer_index, int block, Scratch *scratch) {
    const Transformer *model = pass->model;
    bool is_last = layer_index == model->n_layers;
    if (is_last && pass->batch->pooled_tokens) {
        if (block == 0) finish_pooled_tokens(pass, &model->layers[layer_index - 1], scratch);
        return;
    }
    size_t tiles = count_tiles(pass->tokens), first = tiles * block / pass->blocks * TILE_ROWS;
    int rows = min_int(tiles * (block + 1) / pass->blocks * TILE_ROWS, pass->tokens) - first;
    if (layer_index == 0) {
        Matrix x = submatrix(pass->x, first, 0);
        TIMED(NORMS, read_embeddings(pass, first, rows, x));
        apply_norm(&model->embedding_norm, x, rows, x);
    } else {
        finish_layer(pass, &model->layers[layer_index - 1], first, rows, scratch);
    }
    if (is_last) write_states(pass, first, rows);
    else start_layer(pass, &model->layers[layer_index], first, rows, scratch);
}

static void run_head(const Pass *pass, int layer_index, int text, int index, Scratch *scratch) {
    const Transformer *model = pass->model;
    const Layer *layer = &model->layers[layer_index];
    const Batch *batch = pass->batch;
    int size = model->head_size, first = batch->starts[text];
    // With grouped keys, several consecutive query heads share one head of keys and values.
    int keys = layer->out.inputs + index / (model->n_heads / model->n_kv_heads) * size;
    Head head = {.queries = submatrix(pass->qkv, first, index * size),
                 .keys = submatrix(pass->qkv, first, keys),
                 .values = submatrix(pass->qkv, first, keys + model->n_kv_heads * size),
                 .length = batch->starts[text + 1] - first,
                 .size = size,
                 .reach = layer->reach};
    if (model->relative_bias)
        head.bias = model->relative_bias + (size_t)(2 * index + 1) * model->max_distance;
    Range queries = {0, head.length};
    if (batch->pooled_tokens && layer_index == model->n_layers - 1)
        queries = (Range){batch->pooled_tokens[text], batch->pooled_tokens[text] + 1};
    Dtype dtype = queries.end - queries.first < MIN_INT16_QUERIES ? FLOAT32 : model->attention_dtype;
    TIMED(ATTENTION, attention(dtype, &head, queries, scratch->attention));
}

static void start_helpers(Pass *pass);

// Claims and runs tasks until none is left. A helper also returns as soon as another pass needs its core.
static void run_tasks(Pass *pass, Scratch *scratch, bool is_owner) {
    int n_heads = pass->model->n_heads;
    long per_layer = pass->blocks + (long)pass->batch->texts * n_heads;
    long tasks = pass->model->n_layers * per_layer + pass->blocks;
    long task, helpers_started_at = -1;
    while ((task = pass->next_task) < tasks && (is_owner || busy_threads <= pass->cores)) {
        long layer_index = task / per_layer, index = task % per_layer, head = index - pass->blocks;
        if (is_owner && helpers_started_at < layer_index) {
            start_helpers(pass);
            helpers_started_at = layer_index;
        }
        long first_of_stage = task - (head < 0 ? index : head);
        if (pass->done_tasks < first_of_stage) {
            // Yield instead of sleeping: the wait is shorter than a task, and waking up can take as long.
            sched_yield();
        } else if (atomic_compare_exchange_strong(&pass->next_task, &task, task + 1)) {
            if (head < 0) run_block(pass, layer_index, index, scratch);
            else run_head(pass, layer_index, head / n_heads, head % n_heads, scratch);
            pass->done_tasks++;
        }
    }
}

static void *helper_main(void *argument) {
    struct Helper *helper = argument;
    Scratch scratch;
    Pass *pass = helper->pass;
    if (make_scratch(pass, &scratch)) run_tasks(pass, &scratch, false);
    free_scratch(&scratch);
    busy_threads--;
    helper->exited = true;
    return NULL;
}

static void start_helpers(Pass *pass) {
    for (int i = 0; i < min_int(pass->blocks - 1, MAX_HELPERS) && busy_threads < pass->cores; i++) {
        struct Helper *helper = &pass->helpers[i];
        if (helper->started && !helper->exited) continue;
        if (helper->started) pthread_join(helper->thread, NULL);
        helper->pass = pass;
        helper->exited = false;
        busy_threads++;
        helper->started = pthread_create(&helper->thread, NULL, helper_main, helper) == 0;
        if (!helper->started) busy_threads--;  // without the helper, the pass only takes longer
    }
}

// Returns how many blocks to split the rows into. Fewer are better, since each block reads all of a layer's
// weights, but every thread should get the same number of blocks.
static int count_blocks(int tokens, int threads) {
    threads = min_int(threads, tokens / MIN_ROWS_PER_THREAD);
    return round_up(round_up(tokens, MAX_BLOCK_ROWS) / MAX_BLOCK_ROWS, threads > 1 ? threads : 1);
}

// Computes the last hidden states of the batch. Returns 1, or 0 if memory could not be allocated.
int forward(const Transformer *model, const Batch *batch, int cores) {
    Pass pass = {.model = model, .batch = batch, .tokens = batch->starts[batch->texts], .cores = cores};
    pass.x = allocate_matrix(pass.tokens, model->layers->qkv.inputs);
    pass.qkv = allocate_matrix(pass.tokens, model->layers->qkv.outputs);
    Scratch scratch;
    bool has_memory = make_scratch(&pass, &scratch) && pass.x.values && pass.qkv.values;

    if (has_memory) {
        pass.blocks = count_blocks(pass.tokens, cores - busy_threads++);
        run_tasks(&pass, &scratch, true);
        busy_threads--;
        for (int i = 0; i < MAX_HELPERS; i++)
            if (pass.helpers[i].started) pthread_join(pass.helpers[i].thread, NULL);
    }
    free_scratch(&scratch);
    free(pass.x.values);
    free(pass.qkv.values);
    return has_memory;
}
