// A packed batch through the whole encoder, on the calling thread and on any cores that are idle.
//
// A pass is a list of tasks, in stages. A stage of blocks of rows, which takes each token from one attention
// to the next, alternates with a stage of attention, whose tasks are the heads of each text. Threads take
// tasks in order, and start a stage when the one before is done. So a helper can join or leave at any time.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>

#include "tile.h"

#ifndef TIMED  // the benchmark's profile defines it
#define TIMED(kernel, call) call
#endif

// A block of rows should fit in a core's second cache.
enum { MOST_ROWS = 96, FEWEST_SHARED_ROWS = 18, MOST_HELPERS = 63 };

// What Python needs to know of this instruction set.
const int panel = PANEL, tile_rows = TILE_ROWS, width_unit = WIDTH_UNIT, int16_is_faster = INT16_IS_FASTER;
const int int8_sum_bits = INT8_SUM_BITS;

static atomic_int busy_threads;  // in all passes of this process

typedef struct {
    const EncoderWeights *encoder;
    const int32_t *ids, *positions, *starts;
    int texts, longest, cores;
    int blocks;
    Matrix x, qkv, context;
    float *hidden;
    atomic_long next_task, done_tasks;
    struct Helper {
        pthread_t thread;
        void *pass;
        bool started;
        atomic_bool gone;
    } helpers[MOST_HELPERS];
} Pass;

// A thread's own.
typedef struct {
    void *packed, *packed_inner, *attention;
    Matrix inner;
} Scratch;

static void *allocate(size_t size) { return aligned_alloc(64, (size + 63) / 64 * 64); }

// With an odd number of rows, the panels do not all fall on the same few places in a cache.
static Matrix allocate_matrix(int rows, size_t columns) {
    size_t room = (round_up(rows, TILE_ROWS) + SPARE_ROWS) | 1;
    return (Matrix){allocate(sizeof(float) * room * columns), room * PANEL};
}

static bool make_scratch(const Pass *pass, Scratch *scratch) {
    const Layer *layer = pass->encoder->layers;
    int widest = layer->up.inputs > layer->out.inputs ? layer->up.inputs : layer->out.inputs;
    scratch->packed = allocate(packed_inputs_size(MOST_ROWS, widest));
    scratch->packed_inner = allocate(packed_inputs_size(MOST_ROWS, layer->down.inputs));
    scratch->attention = allocate(attention_scratch_size(pass->longest, pass->encoder->head_size));
    scratch->inner = allocate_matrix(MOST_ROWS, LONGEST_RUN);
    return scratch->packed && scratch->packed_inner && scratch->attention && scratch->inner.values;
}

static void free_scratch(Scratch *scratch) {
    free(scratch->packed);
    free(scratch->packed_inner);
    free(scratch->attention);
    free(scratch->inner.values);
}

static void apply(const Linear *linear, Matrix x, int rows, Finish finish, Matrix y, Scratch *scratch) {
    TIMED(ROUNDING, pack_inputs(linear, x, rows, scratch->packed));
    TIMED(PRODUCTS, multiply(linear, scratch->packed, rows, finish, y));
}

// The inner values would crowd the cache as floats, so they are made and packed a run at a time.
static void feed_forward(const Layer *layer, Finish activation, Matrix x, int rows, Scratch *scratch) {
    TIMED(ROUNDING, pack_inputs(&layer->up, x, rows, scratch->packed));
    Linear up = layer->up, down = layer->down;
    char *packed_inner = scratch->packed_inner;
    for (int left = up.outputs; left; left -= up.outputs) {
        up.outputs = down.inputs = lesser(left, round_up(down.run, WIDTH_UNIT));
        TIMED(ACTIVATED_PRODUCTS, multiply(&up, scratch->packed, rows, activation, scratch->inner));
        TIMED(ROUNDING, packed_inner = pack_inputs(&down, scratch->inner, rows, packed_inner));
        up.weights = (char *)up.weights + packed_weights_size(&up);
        up.bias += up.outputs;
        down.balance += down.inputs;
    }
    TIMED(PRODUCTS, multiply(&layer->down, scratch->packed_inner, rows, ADD_TO_OUTPUT, x));
}

// Rows and columns of padding get zeros.
static void look_up(const Pass *pass, int first, int rows, Matrix x) {
    const EncoderWeights *encoder = pass->encoder;
    int width = encoder->after_embedding.width;
    for (int column = 0; column < encoder->layers->qkv.inputs; column += PANEL)
        memset(at(x, 0, column), 0, sizeof(float) * round_up(rows, TILE_ROWS) * PANEL);
    for (int row = 0; row < rows; row++) {
        const float *word = encoder->words + (size_t)pass->ids[first + row] * width;
        const float *position = encoder->positions + (size_t)pass->positions[first + row] * width;
        int i = 0;
        for (; i + LANES <= width; i += LANES) store(at(x, row, i), load(word + i) + load(position + i));
        for (; i < width; i++) *at(x, row, i) = word[i] + position[i];
    }
}

static void copy_out(Matrix x, int rows, int width, float *hidden) {
    for (int row = 0; row < rows; row++, hidden += width) {
        int i = 0;
        for (; i + LANES <= width; i += LANES) store(hidden + i, load(at(x, row, i)));
        for (; i < width; i++) hidden[i] = *at(x, row, i);
    }
}

// All that follows the attention of layer `depth` - 1, and comes before that of layer `depth`.
static void run_block(const Pass *pass, int depth, int block, Scratch *scratch) {
    const EncoderWeights *encoder = pass->encoder;
    int tokens = pass->starts[pass->texts], width = encoder->after_embedding.width;
    size_t tiles = round_up(tokens, TILE_ROWS) / TILE_ROWS, first = tiles * block / pass->blocks * TILE_ROWS;
    int rows = lesser(tiles * (block + 1) / pass->blocks * TILE_ROWS, tokens) - first;
    Matrix x = from(pass->x, first, 0);

    if (depth == 0) {
        TIMED(NORMS, look_up(pass, first, rows, x));
        TIMED(NORMS, normalize(&encoder->after_embedding, x, rows));
    } else {
        const Layer *layer = &encoder->layers[depth - 1];
        apply(&layer->out, from(pass->context, first, 0), rows, ADD_TO_OUTPUT, x, scratch);
        TIMED(NORMS, normalize(&layer->after_attention, x, rows));
        feed_forward(layer, encoder->activation, x, rows, scratch);
        TIMED(NORMS, normalize(&layer->after_feed_forward, x, rows));
    }
    if (depth < encoder->depth)
        apply(&encoder->layers[depth].qkv, x, rows, STORE, from(pass->qkv, first, 0), scratch);
    else
        TIMED(NORMS, copy_out(x, rows, width, pass->hidden + first * width));
}

static void run_head(const Pass *pass, int text, int head, Scratch *scratch) {
    const EncoderWeights *encoder = pass->encoder;
    int size = encoder->head_size, first = pass->starts[text], length = pass->starts[text + 1] - first;
    const float *bias = encoder->distance_bias;
    if (bias) bias += (size_t)(2 * head + 1) * encoder->reach;
    Matrix qkv = from(pass->qkv, first, 3 * head * size), y = from(pass->context, first, head * size);
    TIMED(ATTENTION, attend(qkv, length, size, bias, scratch->attention, y));
}

static void recruit_helpers(Pass *pass);

// The owner returns when no task is left. A helper returns as soon as its core is wanted for another pass.
static void work(Pass *pass, Scratch *scratch, bool owner) {
    int heads = pass->encoder->heads;
    long per_layer = pass->blocks + (long)pass->texts * heads;
    long tasks = pass->encoder->depth * per_layer + pass->blocks;
    long task, recruited_at = -1;
    while ((task = pass->next_task) < tasks && (owner || busy_threads <= pass->cores)) {
        long depth = task / per_layer, index = task % per_layer, head = index - pass->blocks;
        if (owner && recruited_at < depth) {
            recruit_helpers(pass);
            recruited_at = depth;
        }
        long first_of_stage = task - (head < 0 ? index : head);
        if (pass->done_tasks < first_of_stage) {
            sched_yield();  // the wait is shorter than a task, and waking from sleep can take as long
        } else if (atomic_compare_exchange_strong(&pass->next_task, &task, task + 1)) {
            if (head < 0) run_block(pass, depth, index, scratch);
            else run_head(pass, head / heads, head % heads, scratch);
            pass->done_tasks++;
        }
    }
}

static void *help(void *argument) {
    struct Helper *helper = argument;
    Scratch scratch;
    if (make_scratch(helper->pass, &scratch)) work(helper->pass, &scratch, false);
    free_scratch(&scratch);
    busy_threads--;
    helper->gone = true;
    return NULL;
}

static void recruit_helpers(Pass *pass) {
    for (int i = 0; i < lesser(pass->blocks - 1, MOST_HELPERS) && busy_threads < pass->cores; i++) {
        struct Helper *helper = &pass->helpers[i];
        if (helper->started && !helper->gone) continue;
        if (helper->started) pthread_join(helper->thread, NULL);
        helper->pass = pass;
        helper->gone = false;
        busy_threads++;
        helper->started = pthread_create(&helper->thread, NULL, help, helper) == 0;
        if (!helper->started) busy_threads--;  // the pass only takes longer
    }
}

// No head writes past the last row or the last head, but a product reads whole tiles and padded rows.
static void zero_padding(Matrix context, int rows, int used_width, int width) {
    for (int column = 0; column < width; column += PANEL) {
        size_t first = column < used_width ? rows : 0, end = round_up(rows, TILE_ROWS);
        memset(at(context, first, column), 0, sizeof(float) * PANEL * (end - first));
    }
}

// As few as can be, since each reads all weights. But each of the `threads` should get as many as the others.
static int count_blocks(int tokens, int threads) {
    threads = lesser(threads, tokens / FEWEST_SHARED_ROWS);
    return round_up(round_up(tokens, MOST_ROWS) / MOST_ROWS, threads > 1 ? threads : 1);
}

// Text `i` has the tokens from starts[i] up to starts[i + 1], and at least one. `hidden` is
// [tokens][width]. Returns 0 if there was too little memory, else 1.
int encode(const EncoderWeights *encoder, const int32_t *ids, const int32_t *positions, const int32_t *starts,
           int texts, int cores, float *hidden) {
    Pass pass = {.encoder = encoder, .ids = ids, .positions = positions, .starts = starts, .texts = texts,
                 .cores = cores, .hidden = hidden};
    for (int text = 0; text < texts; text++)
        if (starts[text + 1] - starts[text] > pass.longest) pass.longest = starts[text + 1] - starts[text];
    int tokens = starts[texts], context_width = encoder->layers->out.inputs;
    pass.x = allocate_matrix(tokens, encoder->layers->qkv.inputs);
    pass.qkv = allocate_matrix(tokens, encoder->layers->qkv.outputs);
    pass.context = allocate_matrix(tokens, context_width);
    Scratch scratch;
    bool has_memory =
        make_scratch(&pass, &scratch) && pass.x.values && pass.qkv.values && pass.context.values;

    if (has_memory) {
        zero_padding(pass.context, tokens, encoder->heads * encoder->head_size, context_width);
        pass.blocks = count_blocks(tokens, cores - busy_threads++);
        work(&pass, &scratch, true);
        busy_threads--;
        for (int i = 0; i < MOST_HELPERS; i++)
            if (pass.helpers[i].started) pthread_join(pass.helpers[i].thread, NULL);
    }
    free_scratch(&scratch);
    free(pass.x.values);
    free(pass.qkv.values);
    free(pass.context.values);
    return has_memory;
}
