/* Attention over pages and tree paths, read where they lie.
 *
 * A query's positions, first those of its pages and then those of its path, are cut into spans of a fixed length. Each
 * span has a softmax of its own and sums its values in order, and the spans are merged in order. None of that depends
 * on where a position lies or on the other queries, so a tree node gets the very bits that plain decoding gives it.
 *
 * A task is one span for one tile, which is a few queries of a row and KV head. The tasks that read the same keys and
 * values are neighbours, so memory is read once for all of a tree's nodes and a group's heads.
 */
#include <float.h>

#include "attention.h"
#include "attention_products.h"
#include "pool.h"

#define TILES 16             /* At most so many share one read of a span. */
#define WAVE_BYTES (2 << 20) /* Of partials, for which a long prompt is attended in several waves. */
#define LEAD 8               /* The pages that prefetching is ahead by. */

struct tile {
    int row, head, first, count, spans; /* Queries are numbered token * group + member. */
    _Atomic int unfinished;             /* Whoever does its last span merges them. */
    float *partials;                    /* [spans][count], if it has several spans */
};

struct task {
    struct tile *tile;
    int span, pages; /* pages: how many of the row's lie in this span */
    int peers;       /* The tasks from this one on that read them. */
};

struct attention {
    const struct cache *cache;
    const struct batch *batch;
    const struct projections *projections;
    float *out;
    int group, span;
    /* The present wave. */
    struct tile *tiles;
    struct task *tasks;
    float *partials;
    size_t tile_count, task_count, floats;
};

/* As `maximum`, in one instruction. */
INLINE vec larger(vec a, vec b) {
#if LANES == 8
    return _mm256_max_ps(a, b);
#elif defined(__AVX512F__)
    return _mm512_max_ps(a, b);
#else
    return maximum(a, b);
#endif
}

/* The lanes combined pairwise, which takes a quarter of the time of one after another. */
INLINE float fold(vec v, const int adds) {
#define COMBINE(a, b) (adds ? _mm_add_ps(a, b) : _mm_max_ps(a, b))
    union { vec whole; __m128 parts[LANES / 4]; } x = {v};
    __m128 folded = COMBINE(x.parts[0], x.parts[1]);
#if LANES == 16
    folded = COMBINE(folded, COMBINE(x.parts[2], x.parts[3]));
#endif
    folded = COMBINE(folded, _mm_movehl_ps(folded, folded));
    return COMBINE(folded, _mm_movehdup_ps(folded))[0];
}

/* 2^x for x <= 0, to two ulps and exactly 1 at 0. Zero from -127 down. */
INLINE vec power_of_two(vec x) {
    const float round = 12582912.0f + 127; /* Adding it leaves the nearest integer's exponent in the low bits. */
    const float series[] = {0.00132647352f, 0.00967151753f, 0.0555073377f, 0.24022242f, 0.693146978f, 1};
    x = larger(splat(-127), x);
    vec shifted = x + round, r = x - (shifted - round), y = splat(series[0]);
    UNROLL for (int i = 1; i < 6; i++) y = mul_add(y, r, splat(series[i]));
    return y * (vec)((uvec)shifted << 23);
}

/* Turn scores, which are in bits and padded with -inf, into unnormalized weights in place. Three queries go together,
 * since one alone would wait for its own results. If there are fewer, the last stands in for the others. */
static void soften(const struct cache *c, float *partials, float *scores, size_t stride, int count, int length) {
    for (int first = 0; first < count; first += 3) {
        float *rows[3], *statistics[3];
        vec best[3], totals[3], weights[3];
        UNROLL for (int r = 0; r < 3; r++) {
            int q = MIN(first + r, count - 1);
            rows[r] = scores + q * stride, statistics[r] = partials + q * partial_floats(c) + padded_dim(c);
            best[r] = splat(-FLT_MAX), totals[r] = splat(0);
        }
        for (int i = 0; i < length; i += LANES)
            UNROLL for (int r = 0; r < 3; r++) best[r] = larger(best[r], load(rows[r] + i));
        UNROLL for (int r = 0; r < 3; r++) best[r] = splat(statistics[r][BEST] = fold(best[r], 0));
        for (int i = 0; i < length; i += LANES) {
            UNROLL for (int r = 0; r < 3; r++) weights[r] = power_of_two(load(rows[r] + i) - best[r]);
            UNROLL for (int r = 0; r < 3; r++) store(rows[r] + i, weights[r]), totals[r] += weights[r];
        }
        UNROLL for (int r = 0; r < 3; r++) statistics[r][TOTAL] = fold(totals[r], 1);
    }
}

/* Merge a tile's spans into the first, and write its outputs. */
static void finish(const struct attention *a, const struct tile *tile, float *partials) {
    const struct cache *c = a->cache;
    size_t wide = padded_dim(c), stride = tile->count * partial_floats(c);
    for (int q = 0, n = tile->first; q < tile->count; q++, n++) {
        float *merged = partials + q * partial_floats(c), best = merged[wide + BEST], total = merged[wide + TOTAL];
        for (int span = 1; span < tile->spans; span++) {
            const float *next = merged + span * stride;
            if (next[wide + TOTAL] == 0) break; /* This query ends before its tile does. */
            float new_best = MAX(best, next[wide + BEST]);
            vec kept = power_of_two(splat(best - new_best)), added = power_of_two(splat(next[wide + BEST] - new_best));
            for (size_t i = 0; i < wide; i += LANES)
                store(merged + i, load(merged + i) * kept + load(next + i) * added);
            best = new_best, total = total * kept[0] + next[wide + TOTAL] * added[0];
        }
        size_t token = n / a->group;
        float *out = a->out + ((token * c->heads + tile->head) * a->group + n % a->group) * c->dim;
        float scale = c->value_scale / total;
        for (int i = 0; i < c->dim; i += LANES) store_some(out + i, load(merged + i) * scale, c->dim - i);
    }
}

/* What a token sees of a span: so many positions of its row's pages, then some slots of its path. */
struct view {
    int paged, on_path;
    int *slots, *columns; /* Where the path's entries lie in the cache, and among the scores. */
};

INLINE void find_view(struct view *view, const struct attention *a, size_t token, int start) {
    const struct batch *b = a->batch;
    int at = b->prefix_lengths[token] - start, on_path = 0;
    view->paged = MAX(0, MIN(at, a->span));
    for (const int32_t *slot = b->paths + token * b->depth, *end = slot + b->depth; slot < end && at < a->span; slot++)
        if (*slot >= 0 && at++ >= 0) view->slots[on_path++] = *slot;
    view->on_path = on_path;
}

/* Add the pages that the paths lie in to `count` pages of keys, and return the new count. A tree's nodes are
 * neighbours, so those are few. */
INLINE int list_path_pages(const struct cache *c, int head, const struct view *views, int tokens, const char **keys,
                           int count) {
    for (int t = 0, first = count; t < tokens; t++)
        for (int i = 0; i < views[t].on_path; i++) {
            size_t slot = views[t].slots[i];
            int page = first;
            keys[count] = key_at(c, slot - slot % PAGE, head);
            while (keys[page] != keys[count]) page++;
            count += page == count, views[t].columns[i] = page * PAGE + slot % PAGE;
        }
    return count;
}

/* Put the path's scores straight after those of the row's pages, and pad them to `length`. */
INLINE void line_up(float *scores, const struct view *view, int length) {
    int at = view->paged;
    float aside[LONGEST_SPAN];
    for (int i = 0; i < view->on_path; i++) aside[i] = scores[view->columns[i]];
    for (int i = 0; i < view->on_path; i++) scores[at++] = aside[i];
    for (; at < CEIL_DIV(length, LANES) * LANES; at += LANES) store(scores + at, splat(-INFINITY));
}

/* List the values that a token sees after the positions that its whole tile shares, and return their count. */
INLINE int list_own_values(const struct cache *c, int head, const struct view *view, const char *const *pages,
                           int shared, const char **list) {
    size_t count = 0, value_bytes = padded_dim(c) * item_bytes(c->format);
    for (int at = shared; at < view->paged; at++) list[count++] = pages[at / PAGE] + at % PAGE * value_bytes;
    for (int i = 0; i < view->on_path; i++) list[count++] = value_at(c, view->slots[i], head);
    return count;
}

/* A tile can have so many pages of keys in a span, with one more for padding. */
INLINE int most_pages(const struct attention *a) { return a->span / PAGE + QUERIES * a->batch->depth + 1; }

static void attend_span(const struct attention *a, const struct task *task, struct prefetcher *prefetcher,
                        float *memory) {
    const struct cache cache = *a->cache, *c = &cache; /* A copy, which the compiler knows that no store changes. */
    struct tile *tile = task->tile;
    int count = tile->count, wide = padded_dim(c);
    float *queries = memory, *partials = queries + QUERIES * wide, *scores = partials + QUERIES * partial_floats(c);
    if (tile->spans > 1) partials = tile->partials + task->span * count * partial_floats(c);

    struct view views[QUERIES], *view_of[QUERIES]; /* By token, and by query. */
    int room[QUERIES][2][a->batch->depth + 1], tokens = 0, shared = a->span, paged = 0, longest = 0;
    float scale = c->key_scale * 1.44269504f / sqrtf(c->dim); /* With log2 e, for scores in bits. */
    for (int q = 0, token = tile->first / a->group, member = tile->first % a->group; q < count; q++) {
        const struct projections *p = a->projections;
        rotate_head(queries + q * wide, p, token, tile->head * a->group + member, p->q_norm, scale);
        if (!q || !member) {
            struct view *view = views + tokens;
            view->slots = room[tokens][0], view->columns = room[tokens][1], tokens++;
            find_view(view, a, token, task->span * a->span);
            shared = MIN(shared, view->paged), paged = MAX(paged, view->paged);
            longest = MAX(longest, view->paged + view->on_path);
        }
        view_of[q] = views + tokens - 1;
        if (++member == a->group) member = 0, token++;
    }

    const char *keys[most_pages(a)];
    memcpy(keys, prefetcher->pages, CEIL_DIV(paged, PAGE) * sizeof *keys);
    int pages = list_path_pages(c, tile->head, views, tokens, keys, CEIL_DIV(paged, PAGE));
    size_t stride = (MAX(pages, CEIL_DIV(longest, PAGE)) + 1) * PAGE;
    score_pages(a->cache, scores, stride, queries, count, keys, pages, prefetcher);
    for (int q = 0; q < count; q++) line_up(scores + q * stride, view_of[q], longest);
    soften(a->cache, partials, scores, stride, count, longest);

    const char *const *values = prefetcher->pages + task->pages, *own[LONGEST_SPAN];
    mix_pages(a->cache, partials, scores, stride, count, values, shared, prefetcher);
    for (int q = 0, n = 0; q < count; q++) {
        if (!q || view_of[q] != view_of[q - 1]) n = list_own_values(c, tile->head, view_of[q], values, shared, own);
        if (n) mix_slots(a->cache, partials + q * partial_floats(c), scores + q * stride + shared, own, n);
    }
    if (tile->spans == 1) finish(a, tile, partials);
    else if (--tile->unfinished == 0) finish(a, tile, tile->partials);
}

/* List a task's pages of keys, then of values, and return how many that makes. It also touches each, so that their
 * misses in the TLB overlap. That makes up for most of what huge pages would gain. */
INLINE int list_pages(const struct attention *a, const struct task *task, const char **list) {
    const struct cache c = *a->cache;
    const int32_t *pages = a->batch->page_table + (size_t)task->tile->row * a->batch->pages;
    pages += task->span * (a->span / PAGE);
    for (int i = 0, count = task->pages, head = task->tile->head; i < count; i++) {
        size_t offset = page_offset(&c, pages[i], head);
        __builtin_prefetch(list[i] = c.keys + offset, 0, 2);
        __builtin_prefetch(list[count + i] = c.values + offset, 0, 2);
    }
    return 2 * task->pages;
}

static void attend_spans(const void *job, int begin, int end) {
    const struct attention *a = job;
    size_t floats = QUERIES * (padded_dim(a->cache) + partial_floats(a->cache) + most_pages(a) * PAGE);
    float *memory = scratch(SCRATCH_TASK, floats * sizeof(float));
    struct prefetcher p = {.page_bytes = PAGE * padded_dim(a->cache) * item_bytes(a->cache->format)};
    for (int i = begin; i < end;) {
        int next = MIN(end, i + a->tasks[i].peers);
        p.page = MAX(0, p.page - p.present), p.slowdown = 31 - __builtin_clz(next - i);
        p.count = p.present = list_pages(a, a->tasks + i, p.pages);
        if (next < end) p.count += list_pages(a, a->tasks + next, p.pages + p.present);
        for (; p.page < MIN(LEAD, p.count); p.page++, p.offset = 0)
            for (int at = 0; at < p.page_bytes; at += 64) __builtin_prefetch(p.pages[p.page] + at);
        for (; i < next; i++) attend_span(a, a->tasks + i, &p, memory);
    }
}

/* Add to the wave the queries from `first` to `end`, which fill at most TILES. */
static void plan(struct attention *a, int row, int head, int first, int end) {
    const struct batch *b = a->batch;
    struct tile *tiles = a->tiles + a->tile_count;
    int count = CEIL_DIV(end - first, QUERIES), most_spans = 0, longest = 0;
    for (int t = 0; t < count; t++) {
        int size = CEIL_DIV(end - first, count - t), prefix = 0; /* Even sizes, since a low tile is slow. */
        for (int token = first / a->group; token * a->group < first + size; token++)
            prefix = MAX(prefix, b->prefix_lengths[token]);
        int spans = MAX(1, CEIL_DIV(prefix + b->depth, a->span));
        tiles[t] = (struct tile){row, head, first, size, spans, spans, a->partials + a->floats};
        if (spans > 1) a->floats += spans * size * partial_floats(a->cache);
        most_spans = MAX(most_spans, spans), longest = MAX(longest, prefix), first += size;
    }
    a->tile_count += count;
    for (int span = 0; span < most_spans; span++) {
        int peers = 0, pages = CEIL_DIV(MAX(0, MIN(a->span, longest - span * a->span)), PAGE);
        for (int t = 0; t < count; t++) peers += span < tiles[t].spans;
        for (int t = 0; t < count; t++)
            if (span < tiles[t].spans) a->tasks[a->task_count++] = (struct task){tiles + t, span, pages, peers--};
    }
}

static void run_wave(struct attention *a) {
    parallel_for(a->task_count, attend_spans, a);
    a->tile_count = a->task_count = a->floats = 0;
}

void attend(const struct cache *c, const struct batch *b, float *out, const float *qkv, int query_heads,
            const float *rotary, int rotated, const float *q_norm, const float *k_norm, float eps) {
    struct projections p = {qkv, rotary, q_norm, k_norm, eps, b->tokens, query_heads + 2 * c->heads, c->dim, rotated};
    store_entries(c, &p, b->slots);
    if (!query_heads) return;

    /* Two spans of keys and values should fit in the second-level cache. */
    int group = query_heads / c->heads, span = c->dim <= 64 ? LONGEST_SPAN : LONGEST_SPAN / 2;
    /* A wave ends with the plan that takes it past `most` tasks. */
    size_t task_bytes = QUERIES * partial_floats(c) * sizeof(float), most = WAVE_BYTES / task_bytes;
    size_t room = most + TILES * ((b->pages * PAGE + b->depth) / span + 1);
    char *partials = scratch(SCRATCH_JOB, room * (task_bytes + sizeof(struct tile) + sizeof(struct task)));
    struct tile *tiles = (struct tile *)(partials + room * task_bytes);
    struct attention a = {c, b, &p, out, group, span, tiles, (struct task *)(tiles + room), (float *)partials, 0, 0, 0};
    for (int row = 0; row < b->rows; row++)
        for (int head = 0, end = b->row_starts[row + 1] * group; head < c->heads; head++)
            for (int n = b->row_starts[row] * group; n < end; n += TILES * QUERIES) {
                plan(&a, row, head, n, MIN(end, n + TILES * QUERIES));
                if (a.task_count > most) run_wave(&a);
            }
    run_wave(&a);
}
