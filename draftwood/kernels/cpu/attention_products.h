/* Attention's two products for a tile of queries: with keys for the scores, and with values for the result. */
#pragma once
#include "cache.h"

#define QUERIES 6        /* In a tile, whose sums stay in registers. */
#define LONGEST_SPAN 512 /* Of positions that share one softmax. */

/* A query's result for one span: its weighted values, then its best score and the sum of its weights. */
INLINE size_t partial_floats(const struct cache *c) { return padded_dim(c) + PAGE; }
enum { BEST, TOTAL };

/* The hardware cannot guess where pages lie, so the products prefetch them, a little with each step. Through the
 * present span's pages they do so as fast as they read. The next span's are spread over the tiles that share this one,
 * so that memory and arithmetic are busy at the same time. */
struct prefetcher {
    const char *pages[4 * LONGEST_SPAN / PAGE]; /* The present span's keys and values, then the next one's. */
    int present, count, page_bytes;
    int page, offset; /* How far it has come. */
    int slowdown;     /* In the next span, as a power of two. */
};

/* scores[q][page * PAGE + i], for `count` queries [padded dim]. `pages` and `scores` have room for one more page. */
void score_pages(const struct cache *c, float *scores, size_t stride, const float *queries, int count,
                 const char **pages, int page_count, struct prefetcher *prefetcher);

/* Start `count` partials with the values of the first `length` positions of some pages. */
void mix_pages(const struct cache *c, float *partials, const float *weights, size_t stride, int count,
               const char *const *pages, int length, struct prefetcher *prefetcher);

/* Add single values to one partial. It rounds as `mix_pages` would if they came next in its pages. */
void mix_slots(const struct cache *c, float *partial, const float *weights, const char *const *values, int count);
