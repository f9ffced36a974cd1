/* A pass's tokens, and attention for them. */
#pragma once
#include "cache.h"

struct batch {
    const int32_t *slots, *prefix_lengths, *paths, *row_starts, *page_table;
    int tokens, rows, depth, pages;
};

void attend(const struct cache *c, const struct batch *b, float *out, const float *qkv, int query_heads,
            const float *rotary, int rotated, const float *q_norm, const float *k_norm, float eps);
