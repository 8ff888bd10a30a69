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

enum { FEWEST_SHARED_ROWS = 18, MOST_HELPERS = 63 };

// What Python needs to know of this instruction set.
const int panel = PANEL, most_rows = MOST_ROWS, width_unit = WIDTH_UNIT, int16_is_faster = INT16_IS_FASTER;

static atomic_int busy_threads;  // in all passes of this process

typedef struct {
    const Encoder *encoder;
    const int32_t *ids, *positions, *starts;
    int texts, longest, cores;
    int blocks;
    Matrix hidden, qkv, context;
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
    void *packed, *attention;
    Matrix inner;
} Scratch;

static void *allocate(size_t size) { return aligned_alloc(64, (size + 63) / 64 * 64); }

// A product writes such a matrix from front to back, and attention reads it so. The spare row keeps its
// panels from all falling on the same few places in a cache.
static Matrix allocate_by_panels(size_t rows, size_t columns) {
    return (Matrix){allocate(sizeof(float) * (rows | 1) * columns), PANEL, (rows | 1) * PANEL};
}

static bool make_scratch(const Pass *pass, Scratch *scratch) {
    const Layer *layer = pass->encoder->layers;
    int widest = layer->up.inputs > layer->out.inputs ? layer->up.inputs : layer->out.inputs;
    if (layer->down.inputs > widest) widest = layer->down.inputs;
    scratch->packed = allocate(packed_inputs_size(MOST_ROWS, widest));
    scratch->attention = allocate(attention_scratch_size(pass->longest, pass->encoder->head_size));
    scratch->inner = allocate_by_panels(MOST_ROWS, layer->up.outputs);
    return scratch->packed && scratch->attention && scratch->inner.values;
}

static void free_scratch(Scratch *scratch) {
    free(scratch->packed);
    free(scratch->attention);
    free(scratch->inner.values);
}

static void apply(const Linear *linear, Matrix x, int rows, Finish finish, Matrix y, Scratch *scratch) {
    TIMED(ROUNDING, pack_inputs(linear, x, rows, scratch->packed));
    TIMED(finish >= GELU ? ACTIVATED_PRODUCTS : PRODUCTS, multiply(linear, scratch->packed, rows, finish, y));
}

static void look_up(const Pass *pass, size_t first, int rows, float *x, int stride) {
    const Encoder *encoder = pass->encoder;
    size_t width = encoder->after_embedding.width;
    for (size_t token = first; token < first + rows; token++, x += stride) {
        const float *word = encoder->words + pass->ids[token] * width;
        const float *position = encoder->positions + pass->positions[token] * width;
        for (size_t i = 0; i < width; i++) x[i] = word[i] + position[i];
        memset(x + width, 0, sizeof(float) * (stride - width));
    }
}

// All that follows the attention of layer `depth` - 1, and comes before that of layer `depth`.
static void run_block(const Pass *pass, int depth, int block, Scratch *scratch) {
    const Encoder *encoder = pass->encoder;
    int tokens = pass->starts[pass->texts], stride = pass->hidden.row_stride;
    size_t tiles = round_up(tokens, TILE_ROWS) / TILE_ROWS, first = tiles * block / pass->blocks * TILE_ROWS;
    int rows = lesser(tiles * (block + 1) / pass->blocks * TILE_ROWS, tokens) - first;
    Matrix x = from(pass->hidden, first, 0);

    if (depth == 0) {
        TIMED(NORMS, look_up(pass, first, rows, x.values, stride));
        TIMED(NORMS, normalize(&encoder->after_embedding, x.values, rows, stride));
    } else {
        const Layer *layer = &encoder->layers[depth - 1];
        apply(&layer->out, from(pass->context, first, 0), rows, ADD_TO_OUTPUT, x, scratch);
        TIMED(NORMS, normalize(&layer->after_attention, x.values, rows, stride));
        apply(&layer->up, x, rows, encoder->activation, scratch->inner, scratch);
        apply(&layer->down, scratch->inner, rows, ADD_TO_OUTPUT, x, scratch);
        TIMED(NORMS, normalize(&layer->after_feed_forward, x.values, rows, stride));
    }
    if (depth < encoder->depth) apply(&encoder->layers[depth].qkv, x, rows, STORE, from(pass->qkv, first, 0), scratch);
}

static void run_head(const Pass *pass, int text, int head, Scratch *scratch) {
    const Encoder *encoder = pass->encoder;
    int size = encoder->head_size, first = pass->starts[text], length = pass->starts[text + 1] - first;
    const float *bias = encoder->distance_bias;
    if (bias) bias += (size_t)(2 * head + 1) * encoder->reach;
    Matrix qkv = from(pass->qkv, first, 3 * head * size), y = from(pass->context, first, head * size);
    TIMED(ATTENTION, attend(qkv, length, size, bias, scratch->attention, y));
}

static void recruit_helpers(Pass *pass);

// The owner returns when the pass is done. A helper returns as soon as its core is wanted for another pass.
static void work(Pass *pass, Scratch *scratch, bool owner) {
    int heads = pass->encoder->heads;
    long per_layer = pass->blocks + (long)pass->texts * heads, tasks = pass->encoder->depth * per_layer + pass->blocks;
    for (long task, recruited_at = -1; (task = pass->next_task) < tasks && (owner || busy_threads <= pass->cores);) {
        long depth = task / per_layer, index = task % per_layer, head = index - pass->blocks;
        if (owner && recruited_at < depth) {
            recruit_helpers(pass);
            recruited_at = depth;
        }
        if (pass->done_tasks < task - (head < 0 ? index : head)) {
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

// As few as can be, since each reads all weights. But each of the `threads` should get as many as the others.
static int count_blocks(int tokens, int threads) {
    threads = lesser(threads, tokens / FEWEST_SHARED_ROWS);
    return round_up(round_up(tokens, MOST_ROWS) / MOST_ROWS, threads > 1 ? threads : 1);
}

// Text `i` has the tokens from starts[i] up to starts[i + 1], and at least one. `hidden` gets a padded row
// for each token. Returns 0 if there was too little memory, else 1.
int encode(const Encoder *encoder, const int32_t *ids, const int32_t *positions, const int32_t *starts,
           int texts, int cores, float *hidden) {
    Pass pass = {.encoder = encoder, .ids = ids, .positions = positions, .starts = starts, .texts = texts,
                 .cores = cores, .hidden = {hidden, encoder->layers->qkv.inputs, PANEL}};
    for (int text = 0; text < texts; text++)
        if (starts[text + 1] - starts[text] > pass.longest) pass.longest = starts[text + 1] - starts[text];
    int tokens = starts[texts], context_width = encoder->layers->out.inputs;
    pass.qkv = allocate_by_panels(tokens, encoder->layers->qkv.outputs);
    pass.context = allocate_by_panels(tokens, context_width);
    Scratch scratch;
    bool has_memory = make_scratch(&pass, &scratch) && pass.qkv.values && pass.context.values;

    if (has_memory) {
        for (int padding = encoder->heads * encoder->head_size; padding < context_width; padding += PANEL)
            memset(at(pass.context, 0, padding), 0, sizeof(float) * tokens * PANEL);  // no head writes there
        pass.blocks = count_blocks(tokens, cores - busy_threads++);
        work(&pass, &scratch, true);
        busy_threads--;
        for (int i = 0; i < MOST_HELPERS; i++)
            if (pass.helpers[i].started) pthread_join(pass.helpers[i].thread, NULL);
    }
    free_scratch(&scratch);
    free(pass.qkv.values);
    free(pass.context.values);
    return has_memory;
}
