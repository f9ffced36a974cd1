/* Gated DeltaNet by its plain recurrence, for prompts, decoding, trees and commits alike.
 *
 * A token with key k, query q and decay d meets a head's state S [key, value] twice:
 *
 *   it reads   u = beta (v - d S'k)  and its output  d S'q + (k'q) u,
 *   it writes  S <- d S + k u'.
 *
 * A state's columns are independent, so it is stored in strips of columns, [strip][key][column]. A strip stays in L1
 * while a run of tokens passes over it, and one sweep does a token's write and the next one's read. A tree is walked
 * depth first, and its leaves never write. A node keeps k, u and d, from which a commit repeats its write. So a token
 * gets the same bits whichever way it came.
 */
#include "pool.h"
#include "simd.h"

#define VECTORS 2
#define STRIP (VECTORS * LANES)
#define RUN 64 /* Prompt tokens that are convolved at a time. */
#define PREFETCHED 1024 /* Floats of a state. */
#define NONE (-1)

struct layer {
    const float *convolution, *decay_rates, *decay_bias;
    float *matrices, *inputs, *node_inputs, *node_keys, *node_updates, *node_decays;
    int key_heads, key_dim, value_heads, value_dim;
    int recent; /* The inputs that a state keeps: one less than the convolution's taps. */
    int first_slot;
};

struct batch {
    const int *row_starts, *states, *counts, *snapshots, *slots, *paths;
    int rows, depth;
};

/* A task takes one key head and its value heads, so no other touches these channels: queries, keys and values. */
struct head {
    int number, group, channels;
    struct { int first, count; } parts[3];
};

static struct head head_of(const struct layer *s, int number) {
    int group = s->value_heads / s->key_heads, keys = s->key_heads * s->key_dim, values = group * s->value_dim;
    int first = number * s->key_dim;
    return (struct head){number, group, 2 * keys + s->key_heads * values,
                         {{first, s->key_dim}, {keys + first, s->key_dim}, {2 * keys + number * values, values}}};
}

static void copy_channels(const struct head *head, float *to, const float *from) {
    for (int i = 0; i < 3; i++)
        memmove(to + head->parts[i].first, from + head->parts[i].first, head->parts[i].count * sizeof(float));
}

static float *matrix_of(const struct layer *s, int state, int value_head) {
    return s->matrices + ((size_t)state * s->value_heads + value_head) * s->key_dim * s->value_dim;
}

static float *input_of(const struct layer *s, const struct head *head, int state, int index) {
    return s->inputs + ((size_t)state * s->recent + index) * head->channels;
}

static float *node_input_of(const struct layer *s, const struct head *head, int slot) {
    return s->node_inputs + (size_t)(slot - s->first_slot) * head->channels;
}

static int path_length(const int *path, int depth) {
    int length = 0;
    while (length < depth && path[length] >= 0) length++;
    return length;
}

/* One sweep over a strip */

struct write { const float *key; vec update[VECTORS]; float decay; };
struct read { const float *key, *query; vec by_key[VECTORS], by_query[VECTORS]; };

/* Either of `write` and `read` may be a constant NULL. The read sees what was written.
 * A cold strip comes from memory, and the next one follows it there. */
INLINE void sweep(float *to, const float *from, int key_dim, const struct write *write, struct read *read,
                  int is_cold) {
    vec update[VECTORS], by_key[VECTORS] = {0}, by_query[VECTORS] = {0}, decay = splat(write ? write->decay : 0);
    const float *written = write ? write->key : NULL;
    const float *key = read ? read->key : NULL, *query = read ? read->query : NULL;
    UNROLL for (int j = 0; j < VECTORS; j++) update[j] = write ? write->update[j] : splat(0);
    _Pragma("GCC unroll 2") for (size_t i = 0; i < (size_t)key_dim; i++) {
        UNROLL for (int j = 0; j < VECTORS; j++) {
            size_t at = i * STRIP + j * LANES;
            if (is_cold && j * LANES % 16 == 0) __builtin_prefetch(from + at + PREFETCHED);
            vec state = load(from + at);
            if (write) store(to + at, state = mul_add(splat(written[i]), update[j], state * decay));
            if (read) {
                by_key[j] = mul_add(splat(key[i]), state, by_key[j]);
                by_query[j] = mul_add(splat(query[i]), state, by_query[j]);
            }
        }
    }
    if (read) UNROLL for (int j = 0; j < VECTORS; j++) read->by_key[j] = by_key[j], read->by_query[j] = by_query[j];
}

static struct write write_of(const float *key, const float *update, int width, float decay) {
    struct write write = {key, .decay = decay};
    UNROLL for (int j = 0; j < VECTORS; j++) write.update[j] = load_some(update + j * LANES, width - j * LANES, 0);
    return write;
}

/* A head's last strip may be narrower. It is worked on in a copy of the full width. */
static float *widen(float *copy, float *strip, int key_dim, int width) {
    if (width == STRIP) return strip;
    memset(copy, 0, key_dim * STRIP * sizeof(float));
    for (int i = 0; i < key_dim; i++) memcpy(copy + i * STRIP, strip + i * width, width * sizeof(float));
    return copy;
}

static void narrow(float *strip, const float *wide, int key_dim, int width) {
    if (strip != wide)
        for (int i = 0; i < key_dim; i++) memcpy(strip + i * width, wide + i * STRIP, width * sizeof(float));
}

/* A commit */

/* With an empty path, it is a copy. `spare` has room for a strip. */
static void advance_head(const struct layer *s, const struct head *head, int source, int destination,
                         const int *path, int length, float *spare) {
    int dim = s->key_dim;
    for (int value_head = head->number * head->group; value_head < (head->number + 1) * head->group; value_head++)
        for (int column = 0; column < s->value_dim; column += STRIP) {
            int width = MIN(STRIP, s->value_dim - column);
            float *strip = matrix_of(s, destination, value_head) + column * dim, *to = width == STRIP ? strip : spare;
            const float *from = widen(spare, matrix_of(s, source, value_head) + column * dim, dim, width);
            for (int i = 0; i < length; i++, from = to) {
                size_t node = path[i] - s->first_slot, place = node * s->value_heads + value_head;
                const float *key = s->node_keys + (node * s->key_heads + head->number) * dim;
                const float *update = s->node_updates + place * s->value_dim + column;
                struct write write = write_of(key, update, width, s->node_decays[place]);
                sweep(to, from, dim, &write, NULL, i == 0);
            }
            narrow(strip, from, dim, width);
        }
    for (int i = 0; i < s->recent; i++) {
        int at = length - s->recent + i;
        copy_channels(head, input_of(s, head, destination, i),
                      at >= 0 ? node_input_of(s, head, path[at]) : input_of(s, head, source, s->recent + at));
    }
}

struct moves {
    const struct layer *layer;
    const int *sources, *destinations, *paths;
    int count, depth;
};

static void advance_task(const void *argument, int begin, int end) {
    const struct moves *moves = argument;
    float *spare = scratch(SCRATCH_TASK, moves->layer->key_dim * STRIP * sizeof(float));
    for (int i = begin; i < end; i++) {
        int move = i % moves->count;
        if (moves->destinations[move] < 0) continue;
        struct head head = head_of(moves->layer, i / moves->count);
        const int *path = moves->paths + (size_t)move * moves->depth;
        advance_head(moves->layer, &head, moves->sources[move], moves->destinations[move], path,
                     path_length(path, moves->depth), spare);
    }
}

void advance_states(const struct layer *layer, const int *sources, const int *destinations, const int *paths,
                    int count, int depth) {
    struct moves moves = {layer, sources, destinations, paths, count, depth};
    parallel_for(count * layer->key_heads, advance_task, &moves);
}

/* A pass */

struct pass {
    const struct layer *layer;
    struct batch batch;
    float *out;
    const float *x;
    int x_stride;
};

/* One sweep, by tokens of the run. Level 0 is the row's state, and the others hold the states below tree nodes. */
struct step { int writer, from, to, reader; };

/* Consecutive tokens of one row and head: text up to `text_end`, then any nodes. Its arrays begin at `first`. */
struct run {
    const struct layer *layer;
    const struct pass *pass;
    struct head head;
    int state, first, text_end, end;
    int width, step_count;
    float *mixed;    /* [tokens][width]: the query, the key, and the values, which become the updates */
    float *overlaps; /* k'q */
    float *decays, *betas, *levels;
    int *parents; /* A node's parent's slot. */
    struct step *steps;
};

static const float *x_of(const struct run *run, int token) {
    return run->pass->x + (size_t)token * run->pass->x_stride;
}

static const int *path_of(const struct run *run, int token) {
    return run->pass->batch.paths + (size_t)token * run->pass->batch.depth;
}

/* The input of token `end - back`. Those from before the run are in the state. */
static const float *text_input(const struct run *run, int end, int back) {
    if (end - back >= run->first) return x_of(run, end - back);
    return input_of(run->layer, &run->head, run->state, run->layer->recent + end - back - run->first);
}

/* The inputs that a token's convolution sees, its own last. A node's ancestors have stored theirs already. */
static void find_window(const struct run *run, int token, const float **window) {
    const struct layer *s = run->layer;
    const int *path = path_of(run, token);
    int nodes = token < run->text_end ? 0 : path_length(path, run->pass->batch.depth);
    for (int back = 0; back <= s->recent; back++)
        window[s->recent - back] = back < nodes ? node_input_of(s, &run->head, path[nodes - 1 - back])
                                                : text_input(run, MIN(token + 1, run->text_end), back - nodes + 1);
}

INLINE vec convolve_lanes(const float *const *window, const float *weights, int taps, int channels, int at, int count) {
    vec sum = splat(0);
    for (int tap = 0; tap < taps; tap++)
        sum = mul_add(load_some(window[tap] + at, count, 0), load_some(weights + tap * channels + at, count, 0), sum);
    return sum / (1.0f + exp_vec(-sum));
}

static void convolve(const struct run *run, int token, float *out) {
    int taps = run->layer->recent + 1, channels = run->head.channels;
    const float *window[taps], *weights = run->layer->convolution, *later = x_of(run, MIN(token + 4, run->end - 1));
    find_window(run, token, window);
    for (int part = 0; part < 3; part++) {
        int at = run->head.parts[part].first, left = run->head.parts[part].count;
        for (; left >= LANES; left -= LANES, at += LANES, out += LANES) {
            __builtin_prefetch(later + at); /* Tokens lie too far apart for the processor to foresee it. */
            store(out, convolve_lanes(window, weights, taps, channels, at, LANES));
        }
        if (left) store_some(out, convolve_lanes(window, weights, taps, channels, at, left), left);
        out += left;
    }
}

/* Scales a query and the key after it, and returns their product. */
static float normalize(float *query, int dim) {
    float *key = query + dim;
    vec queries = splat(0), keys = splat(0), both = splat(0);
    for (int i = 0; i < dim; i += LANES) {
        vec q = load_some(query + i, dim - i, 0), k = load_some(key + i, dim - i, 0);
        queries = mul_add(q, q, queries), keys = mul_add(k, k, keys), both = mul_add(q, k, both);
    }
    float query_scale = 1 / sqrtf((sum_lanes(queries) + 1e-6f) * dim), key_scale = 1 / sqrtf(sum_lanes(keys) + 1e-6f);
    for (int i = 0; i < dim; i += LANES) {
        store_some(query + i, load_some(query + i, dim - i, 0) * query_scale, dim - i);
        store_some(key + i, load_some(key + i, dim - i, 0) * key_scale, dim - i);
    }
    return sum_lanes(both) * query_scale * key_scale;
}

static void add_step(struct run *run, int writer, int from, int to, int reader) {
    run->steps[run->step_count++] = (struct step){writer, from, to, reader};
}

static int next_child(const struct run *run, int slot, int start) {
    for (int i = start; i < run->end - run->first; i++)
        if (run->parents[i] == slot) return i;
    return NONE;
}

/* The steps for all below `token`, which has read the state at level `from` and would write its own to `to`.
 * The root's slot is NONE. */
static void plan_subtree(struct run *run, int token, int slot, int from, int to) {
    int child = next_child(run, slot, MAX(token + 1, run->text_end - run->first));
    if (child != NONE || slot == NONE) add_step(run, token, from, to, child);
    while (child != NONE) {
        int sibling = next_child(run, slot, child + 1);
        /* The last child may overwrite its parent's state, so a chain stays in one strip. */
        plan_subtree(run, child, run->pass->batch.slots[run->first + child], to, to + (sibling != NONE || to == 0));
        if ((child = sibling) != NONE) add_step(run, NONE, to, to, child);
    }
}

static void plan(struct run *run) {
    int text = run->text_end - run->first;
    run->step_count = 0;
    for (int token = run->text_end; token < run->end; token++) {
        const int *path = path_of(run, token);
        int length = path_length(path, run->pass->batch.depth);
        run->parents[token - run->first] = length > 1 ? path[length - 2] : NONE;
    }
    for (int i = 0; i < text; i++) add_step(run, i - 1, 0, 0, i);
    plan_subtree(run, text - 1, NONE, 0, 0);
}

/* Takes the run through the strip at `column` of one of the group's value heads. */
static void run_strip(const struct run *run, int member, int column) {
    const struct layer *s = run->layer;
    int dim = s->key_dim, width = MIN(STRIP, s->value_dim - column);
    int value_head = run->head.number * run->head.group + member;
    float *strip = matrix_of(s, run->state, value_head) + column * dim, *own = widen(run->levels, strip, dim, width);
    float *values = run->mixed + 2 * dim + member * s->value_dim + column;
    float *out = run->pass->out + ((size_t)run->first * s->value_heads + value_head) * s->value_dim + column;
    for (const struct step *step = run->steps; step < run->steps + run->step_count; step++) {
        float *from = step->from ? run->levels + step->from * dim * STRIP : own;
        float *to = step->to ? run->levels + step->to * dim * STRIP : own;
        int writer = step->writer, reader = step->reader;
        struct write write;
        struct read read;
        if (reader != NONE) read.query = run->mixed + reader * run->width, read.key = read.query + dim;
        if (writer != NONE) {
            int at = writer * run->width;
            write = write_of(run->mixed + at + dim, values + at, width, run->decays[writer]);
        }
        if (reader == NONE) {
            if (writer != NONE) sweep(to, from, dim, &write, NULL, 0);
            continue;
        }
        if (writer != NONE) sweep(to, from, dim, &write, &read, 0);
        else sweep(to, from, dim, NULL, &read, step == run->steps);
        vec decay = splat(run->decays[reader]);
        UNROLL for (int j = 0; j < VECTORS; j++) {
            int left = width - j * LANES;
            float *value = values + reader * run->width + j * LANES;
            vec update = mul_add(-decay, read.by_key[j], load_some(value, left, 0)) * run->betas[reader];
            vec output = mul_add(splat(run->overlaps[reader]), update, decay * read.by_query[j]);
            store_some(value, update, left);
            store_some(out + (size_t)reader * s->value_heads * s->value_dim + j * LANES, output, left);
        }
    }
    narrow(strip, own, dim, width);
}

static void run_value_head(const struct run *run, int member) {
    const struct layer *s = run->layer;
    const struct pass *pass = run->pass;
    int value_head = run->head.number * run->head.group + member;
    for (int token = run->first; token < run->end; token++) {
        const float *gates = x_of(run, token) + run->head.channels + value_head;
        float a = gates[0] + s->decay_bias[value_head], softplus = a > 20 ? a : log1pf(expf(a));
        run->decays[token - run->first] = expf(s->decay_rates[value_head] * softplus);
        run->betas[token - run->first] = 1 / (1 + expf(-gates[s->value_heads]));
    }
    for (int column = 0; column < s->value_dim; column += STRIP) run_strip(run, member, column);
    for (int token = run->text_end; token < run->end; token++) {
        size_t place = (size_t)(pass->batch.slots[token] - s->first_slot) * s->value_heads + value_head;
        const float *update = run->mixed + (token - run->first) * run->width + 2 * s->key_dim + member * s->value_dim;
        memcpy(s->node_updates + place * s->value_dim, update, s->value_dim * sizeof(float));
        s->node_decays[place] = run->decays[token - run->first];
    }
}

static void run_tokens(struct run *run) {
    const struct layer *s = run->layer;
    const struct head *head = &run->head;
    for (int token = run->first; token < run->end; token++) {
        float *mixed = run->mixed + (token - run->first) * run->width;
        int slot = run->pass->batch.slots[token], is_node = token >= run->text_end;
        if (is_node) copy_channels(head, node_input_of(s, head, slot), x_of(run, token));
        convolve(run, token, mixed);
        run->overlaps[token - run->first] = normalize(mixed, s->key_dim);
        if (!is_node) continue;
        size_t place = (size_t)(slot - s->first_slot) * s->key_heads + head->number;
        memcpy(s->node_keys + place * s->key_dim, mixed + s->key_dim, s->key_dim * sizeof(float));
    }
    plan(run);
    for (int member = 0; member < head->group; member++) run_value_head(run, member);
    for (int i = 0; i < s->recent; i++)
        copy_channels(head, input_of(s, head, run->state, i), text_input(run, run->text_end, s->recent - i));
}

static void run_row(const struct pass *pass, int row, int key_head) {
    const struct layer *s = pass->layer;
    struct run run = {s, pass, head_of(s, key_head), pass->batch.states[row], pass->batch.row_starts[row]};
    int text_end = run.first + pass->batch.counts[row], end = pass->batch.row_starts[row + 1];
    size_t most = MIN(pass->batch.counts[row], RUN) + end - text_end; /* Tokens in a run. */
    size_t levels = (pass->batch.depth + 1) * s->key_dim * STRIP;
    run.width = 2 * s->key_dim + run.head.group * s->value_dim;
    size_t floats = levels + most * (run.width + 3);
    run.levels = scratch(SCRATCH_TASK, floats * sizeof(float) + most * sizeof(int) + (most + 1) * sizeof(struct step));
    run.mixed = run.levels + levels, run.overlaps = run.mixed + most * run.width;
    run.decays = run.overlaps + most, run.betas = run.decays + most;
    run.parents = (int *)(run.betas + most), run.steps = (struct step *)(run.parents + most);
    for (; run.first < end; run.first = run.end) {
        int snapshot = NONE; /* One ends the run. */
        for (run.text_end = run.first; snapshot < 0 && run.text_end < MIN(text_end, run.first + RUN);)
            snapshot = pass->batch.snapshots[run.text_end++];
        run.end = run.text_end == text_end ? end : run.text_end;
        run_tokens(&run);
        if (snapshot >= 0) advance_head(s, &run.head, run.state, snapshot, NULL, 0, run.levels);
    }
}

static void pass_task(const void *argument, int begin, int end) {
    const struct pass *pass = argument;
    /* By head and then by row, so that any range has its share of a long prompt. */
    for (int i = begin; i < end; i++) run_row(pass, i % pass->batch.rows, i / pass->batch.rows);
}

void delta_net(const struct layer *layer, const struct batch *batch, float *out, const float *x, int x_stride) {
    parallel_for(batch->rows * layer->key_heads, pass_task, &(struct pass){layer, *batch, out, x, x_stride});
}
