/* The layout of a layer's keys and values, and the rotation that keys and queries share.
 *
 * The cache is [page][head], and each of those holds its keys and then its values. Keys are [dim][PAGE], so a page's
 * scores are whole vectors and need no horizontal sum. Values are [PAGE][dim], with dim padded to a multiple of PAGE.
 */
#pragma once
#include "simd.h"

#define PAGE 16

struct cache {
    char *keys, *values; /* Those of the first page and head. */
    int heads, dim, format;
    float key_scale, value_scale; /* What its entries were divided by. */
};

/* The tokens of a pass, as the QKV product left them. */
struct projections {
    const float *qkv, *rotary, *q_norm, *k_norm;
    float eps;
    int tokens, heads, dim, rotated; /* heads: of all three kinds; rotated: how many first dimensions RoPE turns */
};

INLINE int padded_dim(const struct cache *c) { return CEIL_DIV(c->dim, PAGE) * PAGE; }

INLINE size_t page_offset(const struct cache *c, size_t page, int head) {
    return (page * c->heads + head) * (c->dim + padded_dim(c)) * PAGE * item_bytes(c->format);
}
INLINE char *key_at(const struct cache *c, size_t slot, int head) {
    return c->keys + page_offset(c, slot / PAGE, head) + slot % PAGE * item_bytes(c->format);
}
INLINE char *value_at(const struct cache *c, size_t slot, int head) {
    return c->values + page_offset(c, slot / PAGE, head) + slot % PAGE * padded_dim(c) * item_bytes(c->format);
}

/* A token's head, normalized if there is a `norm`, turned by RoPE, and scaled. */
void rotate_head(float *out, const struct projections *p, size_t token, int head, const float *norm, float scale);

void store_entries(const struct cache *c, const struct projections *p, const int32_t *slots);
