/* Writing the cache: the head norms, RoPE, rounding, and the move of accepted nodes.
 *
 * A key is a column of its page and touches all its cache lines. So threads divide the heads, and not a page's tokens.
 */
#include "cache.h"

#include "pool.h"

void rotate_head(float *out, const struct projections *p, size_t token, int head, const float *norm, float scale) {
    const float *x = p->qkv + (token * p->heads + head) * p->dim, *cos = p->rotary + token * p->rotated;
    int half = p->rotated / 2, i = 0;
    if (norm) rms_norm(out, x, norm, p->dim, p->eps), x = out;
    for (; i + LANES <= half; i += LANES) {
        vec low = load(x + i), high = load(x + half + i), c = load(cos + i), s = load(cos + half + i);
        store(out + i, (low * c - high * s) * scale);
        store(out + half + i, (high * c + low * s) * scale);
    }
    for (; i < half; i++) {
        float low = x[i], high = x[half + i], c = cos[i], s = cos[half + i];
        out[i] = (low * c - high * s) * scale, out[half + i] = (high * c + low * s) * scale;
    }
    for (i = p->rotated; i < p->dim; i++) out[i] = x[i] * scale;
}

/* The nearest E4M3, and the even one on a tie. */
INLINE uint8_t to_float8(float x) {
    union { float x; uint32_t bits; } size = {fabsf(x) < 448.0f ? fabsf(x) : 448.0f};
    int normal = ((size.bits + 0x7ffff + (size.bits >> 20 & 1)) >> 20) - (120 << 3);
    return (x < 0) << 7 | (size.x < 0x1p-6f ? lrintf(size.x * 512) : normal);
}

/* A head in the cache's format. What is too large for that format becomes its largest number. */
static void encode(char *out, const float *x, int dim, float scale, int format) {
    if (format == FLOAT32) {
        memcpy(out, x, dim * sizeof(float));
    } else if (format == FLOAT8) {
        for (int i = 0; i < dim; i++) out[i] = to_float8(x[i] / scale);
    } else {
        __m256 most = _mm256_set1_ps(65504.0f);
        for (int i = 0; i < dim; i += 8) {
            __m256i inside = _mm256_cmpgt_epi32(_mm256_set1_epi32(dim - i), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
            __m256 v = _mm256_max_ps(-most, _mm256_min_ps(most, _mm256_maskload_ps(x + i, inside)));
            _mm_storeu_si128((__m128i *)(out + 2 * i), _mm256_cvtps_ph(v, 0));
        }
    }
}

/* To a column of a page, from items that lie `stride` apart. `volatile` keeps gcc from a slower vector loop. */
static void write_key(char *to, const char *from, size_t stride, int dim, int format) {
#define COPY(type) _Pragma("GCC unroll 8") for (size_t i = 0; i < (size_t)dim; i++) \
    ((volatile type *)to)[i * PAGE] = ((const type *)from)[i * stride]
    if (format == FLOAT32) COPY(uint32_t);
    else if (format == FLOAT16) COPY(uint16_t);
    else COPY(uint8_t);
}

/* Stores wait for their lines one after another, and prefetches do not. */
INLINE void prefetch_slot(const struct cache *c, size_t slot, int head, int has_keys) {
    const char *value = value_at(c, slot, head), *keys = key_at(c, slot, head);
    int bytes = c->dim * item_bytes(c->format);
    for (int i = 0; i < bytes; i += 64) __builtin_prefetch(value + i, 1);
    for (int i = 0; !has_keys && i < bytes * PAGE; i += 64) __builtin_prefetch(keys + i, 1);
}

struct storing {
    const struct cache *cache;
    const struct projections *projections;
    const int32_t *slots;
    int runs; /* Of PAGE tokens. A task is one run of one head. */
};

static void store_runs(const void *job, int begin, int end) {
    const struct storing *s = job;
    const struct cache *c = s->cache;
    const struct projections *p = s->projections;
    const int32_t *slots = s->slots;
    float key[c->dim], encoded[padded_dim(c)];
    for (int task = begin; task < end; task++) {
        int head = task / s->runs, first = task % s->runs * PAGE, last = MIN(first + PAGE, p->tokens) - 1;
        for (int token = first; token <= last; token++)
            prefetch_slot(c, slots[token], head, token > first && slots[token] / PAGE == slots[token - 1] / PAGE);
        for (int token = first; token <= last; token++) {
            const float *value = p->qkv + ((token + 1L) * p->heads - c->heads + head) * c->dim;
            encode(value_at(c, slots[token], head), value, c->dim, c->value_scale, c->format);
            rotate_head(key, p, token, p->heads - 2 * c->heads + head, p->k_norm, 1);
            encode((char *)encoded, key, c->dim, c->key_scale, c->format);
            write_key(key_at(c, slots[token], head), (char *)encoded, 1, c->dim, c->format);
        }
    }
}

void store_entries(const struct cache *c, const struct projections *p, const int32_t *slots) {
    struct storing s = {c, p, slots, CEIL_DIV(p->tokens, PAGE)};
    parallel_for(c->heads * s.runs, store_runs, &s);
}

struct moving {
    const struct cache *cache;
    const int32_t *sources, *destinations;
    int count;
};

static void move_heads(const void *job, int begin, int end) {
    const struct moving *m = job;
    const struct cache *c = m->cache;
    for (int head = begin; head < end; head++)
        for (int n = 0; n < m->count; n++) {
            int from = m->sources[n], to = m->destinations[n];
            if (to < 0) continue;
            memcpy(value_at(c, to, head), value_at(c, from, head), c->dim * item_bytes(c->format));
            write_key(key_at(c, to, head), key_at(c, from, head), PAGE, c->dim, c->format);
        }
}

void move(const struct cache *c, const int32_t *sources, const int32_t *destinations, int count) {
    int moves = 0;
    for (int n = 0; n < count; n++) moves += destinations[n] >= 0;
    if (moves) parallel_for(c->heads, move_heads, &(struct moving){c, sources, destinations, count});
}
