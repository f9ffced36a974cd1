/* Attention over pages and tree paths, read where they lie, with the head norms, RoPE and the cache write before it.
 *
 * Keys are [page][head][dim][PAGE], so a page's scores are whole vectors and need no horizontal sum. Values are
 * [page][head][PAGE][dim], with dim padded to a multiple of PAGE. A query sums over positions in their order, whether
 * they lie in its pages or on its path, so a tree node gets the very bits that plain decoding would give it.
 */
#include "pool.h"
#include "simd.h"

#define PAGE 16
#define VECS (PAGE / LANES)
#define QUERIES 6 /* That share one read of the cache. */

struct cache {
    char *keys, *values;
    int heads, dim, format;
    float key_scale, value_scale; /* What its entries were divided by. */
};

struct batch {
    const int32_t *slots, *prefix_lengths, *paths, *row_starts, *page_table;
    int tokens, rows, depth, pages;
};

struct tile { int row, head, first, count; }; /* Queries of one row and KV head, numbered token * group + member. */

struct attention {
    const struct cache *cache;
    const struct batch *batch;
    float *qkv, *out;
    const float *rotary, *q_norm, *k_norm;
    float eps;
    int query_heads, rotated; /* rotated: how many of a head's first dimensions RoPE turns */
    struct tile *tiles;
};

INLINE int padded_dim(const struct cache *c) { return CEIL_DIV(c->dim, PAGE) * PAGE; }

INLINE char *key_page(const struct cache *c, size_t page, int head) {
    return c->keys + (page * c->heads + head) * c->dim * PAGE * item_bytes(c->format);
}
INLINE char *value_at(const struct cache *c, size_t slot, int head) {
    return c->values + ((slot / PAGE * c->heads + head) * PAGE + slot % PAGE) * padded_dim(c) * item_bytes(c->format);
}
INLINE float *head_of(const struct attention *a, size_t token, int head) {
    return a->qkv + (token * (a->query_heads + 2 * a->cache->heads) + head) * a->cache->dim;
}

/* The nearest E4M3, and the even one on a tie. */
INLINE uint8_t to_float8(float x) {
    union { float x; uint32_t bits; } size = {fminf(fabsf(x), 448.0f)};
    int normal = ((size.bits + 0x7ffff + (size.bits >> 20 & 1)) >> 20) - (120 << 3);
    return (x < 0) << 7 | (size.x < 0x1p-6f ? lrintf(size.x * 512) : normal);
}

INLINE void put(char *base, int index, float x, int format) {
    if (format == FLOAT32) ((float *)base)[index] = x;
    else if (format == FLOAT8) base[index] = to_float8(x);
    else ((uint16_t *)base)[index] = _cvtss_sh(x > 65504.0f ? 65504.0f : x < -65504.0f ? -65504.0f : x, 0);
}

static void rotate_and_store(const void *job, int begin, int end) {
    const struct attention *a = job;
    const struct cache *c = a->cache;
    int half = a->rotated / 2;
    for (int token = begin; token < end; token++) {
        const float *cos = a->rotary + (size_t)token * a->rotated, *sin = cos + half;
        for (int head = 0; head < a->query_heads + c->heads; head++) {
            int is_query = head < a->query_heads;
            float *x = head_of(a, token, head), scale = is_query ? c->key_scale / sqrtf(c->dim) : 1.0f;
            if (a->q_norm) rms_norm(x, x, is_query ? a->q_norm : a->k_norm, c->dim, a->eps);
            for (int i = 0; i < half; i++) {
                float low = x[i], high = x[half + i];
                x[i] = (low * cos[i] - high * sin[i]) * scale;
                x[half + i] = (high * cos[i] + low * sin[i]) * scale;
            }
            for (int i = a->rotated; i < c->dim; i++) x[i] *= scale;
        }
        int slot = a->batch->slots[token];
        for (int head = 0; head < c->heads; head++) {
            const float *k = head_of(a, token, a->query_heads + head), *v = k + c->heads * c->dim;
            char *keys = key_page(c, slot / PAGE, head), *values = value_at(c, slot, head);
            for (int i = 0; i < c->dim; i++) {
                put(keys, i * PAGE + slot % PAGE, c->format == FLOAT8 ? k[i] / c->key_scale : k[i], c->format);
                put(values, i, c->format == FLOAT8 ? v[i] / c->value_scale : v[i], c->format);
            }
        }
    }
}

/* sums[q][0:PAGE] (+)= the sum over i < count of factors[q][i] * items[i][0:PAGE]. Both of attention's products have
 * this form. It prefetches the same items of the page at `next`, since the hardware cannot guess where that lies. */
INLINE void accumulate(float *sums, size_t sums_stride, int resume, const float *factors, size_t factors_stride,
                       const char *items, const char *next, size_t item_stride, int count, const int queries,
                       const int format) {
    vec acc[QUERIES][VECS];
    UNROLL for (int q = 0; q < queries; q++)
        UNROLL for (int v = 0; v < VECS; v++) acc[q][v] = resume ? load(sums + q * sums_stride + v * LANES) : splat(0);
    for (int i = 0; i < count; i++) {
        size_t offset = i * item_stride * item_bytes(format);
        __builtin_prefetch(next + offset);
        vec item[VECS];
        UNROLL for (int v = 0; v < VECS; v++) {
            const char *at = items + offset + v * LANES * item_bytes(format);
            item[v] = load_as(at, format);
        }
        UNROLL for (int q = 0; q < queries; q++)
            UNROLL for (int v = 0; v < VECS; v++)
                acc[q][v] = add_product(acc[q][v], splat(factors[q * factors_stride + i]), item[v]);
    }
    UNROLL for (int q = 0; q < queries; q++)
        UNROLL for (int v = 0; v < VECS; v++) store(sums + q * sums_stride + v * LANES, acc[q][v]);
}

/* Turn scores into unnormalized weights in place, and return their sum. The buffer has room to pad them. */
static float soften(float *scores, int length) {
    store(scores + length, splat(-INFINITY));
    vec best = splat(-INFINITY), sum = splat(0);
    for (int i = 0; i < length; i += LANES) best = maximum(best, load(scores + i));
    float shift = max_lane(best);
    for (int i = 0; i < length; i += LANES) {
        vec weights = exp_vec(load(scores + i) - shift);
        store(scores + i, weights);
        sum += weights;
    }
    return sum_lanes(sum);
}

INLINE void attend_tile(const struct attention *a, struct tile tile, const int queries, const int format) {
    const struct cache *c = a->cache;
    const struct batch *b = a->batch;
    const int32_t *pages = b->page_table + (size_t)tile.row * b->pages;
    int group = a->query_heads / c->heads, dim = c->dim, wide = padded_dim(c), shortest = INT32_MAX, longest = 0;
    for (int q = 0; q < queries; q++) {
        int length = b->prefix_lengths[(tile.first + q) / group];
        shortest = MIN(shortest, length), longest = MAX(longest, length);
    }
    size_t stride = (CEIL_DIV(longest + b->depth, PAGE) + 1) * PAGE;
    float *query = scratch(SCRATCH_TASK, queries * (2 * wide + stride) * sizeof(float));
    float *mixed = query + queries * wide, *scores = mixed + queries * wide;
    for (int q = 0, n = tile.first; q < queries; q++, n++)
        memcpy(query + q * wide, head_of(a, n / group, tile.head * group + n % group), dim * sizeof(float));

    for (int page = 0, last = (longest - 1) / PAGE; page <= last; page++)
        accumulate(scores + page * PAGE, stride, 0, query, wide, key_page(c, pages[page], tile.head),
                   key_page(c, pages[MIN(page + 1, last)], tile.head), PAGE, dim, queries, format);

    int lengths[QUERIES], scored_page = -1;
    float totals[QUERIES], path_scores[QUERIES * PAGE];
    for (int q = 0; q < queries; q++) {
        int token = (tile.first + q) / group, length = b->prefix_lengths[token];
        const int32_t *path = b->paths + (size_t)token * b->depth;
        for (int i = 0; i < b->depth; i++) {
            if (path[i] < 0) continue;
            if (path[i] / PAGE != scored_page) { /* A tree's nodes are neighbours, so one page serves most. */
                const char *keys = key_page(c, scored_page = path[i] / PAGE, tile.head);
                accumulate(path_scores, PAGE, 0, query, wide, keys, keys, PAGE, dim, queries, format);
            }
            scores[q * stride + length++] = path_scores[q * PAGE + path[i] % PAGE];
        }
        totals[q] = soften(scores + q * stride, lengths[q] = length);
    }

    /* The positions that all queries share, then each one's own. */
    memset(mixed, 0, queries * wide * sizeof(float));
    for (int page = 0, last = (shortest - 1) / PAGE; page <= last; page++) {
        const char *values = value_at(c, (size_t)pages[page] * PAGE, tile.head);
        const char *next = value_at(c, (size_t)pages[MIN(page + 1, last)] * PAGE, tile.head);
        for (int i = 0; i < wide; i += PAGE)
            accumulate(mixed + i, wide, 1, scores + page * PAGE, stride, values + i * item_bytes(format),
                       next + i * item_bytes(format), wide, MIN(PAGE, shortest - page * PAGE), queries, format);
    }
    for (int q = 0, n = tile.first; q < queries; q++, n++) {
        size_t token = n / group;
        int prefix = b->prefix_lengths[token];
        const int32_t *path = b->paths + token * b->depth;
        for (int at = shortest; at < lengths[q]; at++) {
            while (at >= prefix && *path < 0) path++;
            int slot = at < prefix ? pages[at / PAGE] * PAGE + at % PAGE : *path++;
            for (int i = 0; i < wide; i += PAGE) {
                const char *values = value_at(c, slot, tile.head) + i * item_bytes(format);
                accumulate(mixed + q * wide + i, 0, 1, scores + q * stride + at, 0, values, values, 0, 1, 1, format);
            }
        }
        float *out = a->out + (token * a->query_heads + tile.head * group + n % group) * dim;
        for (int i = 0; i < dim; i++) out[i] = mixed[q * wide + i] / totals[q] * c->value_scale;
    }
}

static void attend_tiles(const void *job, int begin, int end) {
    const struct attention *a = job;
    for (int i = begin; i < end; i++) switch (a->tiles[i].count) {
#define CASE(queries)                                                                        \
    case queries:                                                                            \
        if (a->cache->format == FLOAT32) attend_tile(a, a->tiles[i], queries, FLOAT32);      \
        else if (a->cache->format == FLOAT16) attend_tile(a, a->tiles[i], queries, FLOAT16); \
        else attend_tile(a, a->tiles[i], queries, FLOAT8);                                   \
        break;
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
    }
}

void attend(const struct cache *c, const struct batch *b, float *out, float *qkv, int query_heads,
            const float *rotary, int rotated, const float *q_norm, const float *k_norm, float eps) {
    int group = query_heads / c->heads, count = 0;
    struct tile *tiles = scratch(SCRATCH_JOB, (b->tokens * group / QUERIES + b->rows) * c->heads * sizeof *tiles);
    for (int head = 0; head < c->heads; head++)
        for (int row = 0; row < b->rows; row++)
            for (int n = b->row_starts[row] * group, end = b->row_starts[row + 1] * group; n < end; n += QUERIES)
                tiles[count++] = (struct tile){row, head, n, MIN(QUERIES, end - n)};
    struct attention a = {c, b, qkv, out, rotary, q_norm, k_norm, eps, query_heads, rotated, tiles};
    parallel_for(b->tokens, rotate_and_store, &a);
    parallel_for(count, attend_tiles, &a);
}

void move(const struct cache *c, const int32_t *sources, const int32_t *destinations, int count) {
    size_t size = item_bytes(c->format);
    for (int n = 0; n < count; n++) {
        int from = sources[n], to = destinations[n];
        if (to < 0) continue;
        for (int head = 0; head < c->heads; head++) {
            memcpy(value_at(c, to, head), value_at(c, from, head), c->dim * size);
            const char *source = key_page(c, from / PAGE, head) + from % PAGE * size;
            char *destination = key_page(c, to / PAGE, head) + to % PAGE * size;
            if (c->format == FLOAT32)
                for (int i = 0; i < c->dim; i++) ((float *)destination)[i * PAGE] = ((float *)source)[i * PAGE];
            else if (c->format == FLOAT16)
                for (int i = 0; i < c->dim; i++) ((short *)destination)[i * PAGE] = ((short *)source)[i * PAGE];
            else
                for (int i = 0; i < c->dim; i++) destination[i * PAGE] = source[i * PAGE];
        }
    }
}
