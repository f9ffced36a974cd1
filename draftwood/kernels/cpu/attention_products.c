#include "attention_products.h"

#define VECS (PAGE / LANES)
#define VALUE_PAGES 4 /* So many stay in the first-level cache while their dimensions take turns. */

/* Where to prefetch during PAGE steps that read `bytes`, and how far to advance with each. */
INLINE const char *claim(struct prefetcher *p, int bytes, size_t *advance) {
    if (p->page >= p->count) return *advance = 0, (const char *)p;
    const char *at = p->pages[p->page] + p->offset;
    bytes = MIN(p->page < p->present ? bytes : bytes >> p->slowdown, p->page_bytes - p->offset);
    *advance = (size_t)bytes / PAGE;
    if ((p->offset += bytes) == p->page_bytes) p->offset = 0, p->page++;
    return at;
}

/* sums[q][:] (+)= the sum over i < count of factors[q][i] * items[i][:]. An item of keys is row i of a few pages, side
 * by side. Items of values run through one page after another. */
struct product {
    float *sums;
    const float *factors;
    size_t sums_stride, factors_stride;
    const char *const *pages;
    int count;
    struct prefetcher *prefetcher;
    size_t offset, item_stride; /* In bytes. From here on, for values only. */
    int resumes;
};

enum operand { KEYS, VALUES };

INLINE void multiply(const struct product *p, const int operand, const int queries, const int vecs, const int format) {
    size_t vec_bytes = LANES * item_bytes(format), stride = operand == KEYS ? VECS * vec_bytes : p->item_stride;
    vec sums[QUERIES][4];
    UNROLL for (int q = 0; q < queries; q++)
        UNROLL for (int v = 0; v < vecs; v++)
            sums[q][v] = operand == VALUES && p->resumes ? load(p->sums + q * p->sums_stride + v * LANES) : splat(0);
    for (size_t first = 0, advance; first < (size_t)p->count; first += PAGE) {
        const char *ahead = claim(p->prefetcher, PAGE * vecs * vec_bytes, &advance);
        const char *values = operand == KEYS ? NULL : p->pages[first / PAGE] + p->offset;
        for (size_t i = first, end = MIN(first + PAGE, (size_t)p->count); i < end; i++, ahead += advance) {
            UNROLL for (size_t line = 0; line < vecs * vec_bytes; line += 64) __builtin_prefetch(ahead + line);
            vec items[4];
            UNROLL for (int v = 0; v < vecs; v++)
                items[v] = load_as(operand == KEYS ? p->pages[v / VECS] + i * stride + v % VECS * vec_bytes
                                                   : values + (i - first) * stride + v * vec_bytes, format);
            UNROLL for (int q = 0; q < queries; q++) {
                vec factor = splat(p->factors[q * p->factors_stride + i]);
                UNROLL for (int v = 0; v < vecs; v++) sums[q][v] = add_product(sums[q][v], factor, items[v]);
            }
        }
    }
    float *out = p->sums;
    size_t out_stride = p->sums_stride;
    UNROLL for (int q = 0; q < queries; q++)
        UNROLL for (int v = 0; v < vecs; v++) store(out + q * out_stride + v * LANES, sums[q][v]);
}

/* The vectors across a product: as many as the registers hold, and fewer for what is left over. */
#define WIDE(queries) (LANES == 16 || (queries) <= 2 ? 4 : 2)
#define NARROW(operand) ((operand) == KEYS ? 2 : VECS)

#define DEFINE(operand, queries, format)                                                                      \
    static void multiply_##operand##_##queries##_##format(const struct product *p, int is_wide) {             \
        if (is_wide && WIDE(queries) > NARROW(operand)) multiply(p, operand, queries, WIDE(queries), format); \
        else multiply(p, operand, queries, NARROW(operand), format);                                          \
    }
#define ENTRY(operand, queries, format) [operand][queries][format] = multiply_##operand##_##queries##_##format,
#define FORMATS(X, operand, queries) \
    X(operand, queries, FLOAT32) X(operand, queries, FLOAT16) X(operand, queries, FLOAT8)
#define OPERANDS(X, queries) FORMATS(X, KEYS, queries) FORMATS(X, VALUES, queries)
#define VARIANTS(X) OPERANDS(X, 1) OPERANDS(X, 2) OPERANDS(X, 3) OPERANDS(X, 4) OPERANDS(X, 5) OPERANDS(X, 6)

VARIANTS(DEFINE)
static void (*const multipliers[2][QUERIES + 1][FLOAT8 + 1])(const struct product *, int) = {VARIANTS(ENTRY)};

void score_pages(const struct cache *c, float *scores, size_t stride, const float *queries, int count,
                 const char **pages, int page_count, struct prefetcher *prefetcher) {
    struct product p = {scores, queries, stride, padded_dim(c), pages, c->dim, prefetcher, 0, 0, 0};
    pages[page_count] = pages[0];
    for (int page = 0; page < page_count;) {
        int is_wide = (page_count - page) * VECS > NARROW(KEYS);
        p.sums = scores + page * PAGE, p.pages = pages + page;
        multipliers[KEYS][count][c->format](&p, is_wide);
        page += (is_wide ? WIDE(count) : NARROW(KEYS)) / VECS;
    }
}

void mix_pages(const struct cache *c, float *partials, const float *weights, size_t stride, int count,
               const char *const *pages, int length, struct prefetcher *prefetcher) {
    int dim = padded_dim(c), size = item_bytes(c->format);
    struct product p = {partials, weights, partial_floats(c), stride, pages, 0, prefetcher, 0, dim * size, 0};
    for (int first = 0; first < MAX(length, 1); first += VALUE_PAGES * PAGE) { /* Without any, it writes zeros. */
        p.factors = weights + first, p.pages = pages + first / PAGE;
        p.count = MIN(VALUE_PAGES * PAGE, length - first), p.resumes = first > 0;
        for (int i = 0; i < dim;) {
            int is_wide = i + WIDE(count) * LANES <= dim;
            p.sums = partials + i, p.offset = i * size;
            multipliers[VALUES][count][c->format](&p, is_wide);
            i += (is_wide ? WIDE(count) : NARROW(VALUES)) * LANES;
        }
    }
}

INLINE void mix_dimensions(float *partial, const float *weights, const char *const *values, int count, size_t first,
                           const int vecs, const int format) {
    vec sums[4];
    UNROLL for (int v = 0; v < vecs; v++) sums[v] = load(partial + first + v * LANES);
    for (int n = 0; n < count; n++)
        UNROLL for (int v = 0; v < vecs; v++) {
            vec item = load_as(values[n] + (first + v * LANES) * item_bytes(format), format);
            sums[v] = mul_add(splat(weights[n]), item, sums[v]);
        }
    UNROLL for (int v = 0; v < vecs; v++) store(partial + first + v * LANES, sums[v]);
}

void mix_slots(const struct cache *c, float *partial, const float *weights, const char *const *values, int count) {
    int i = 0, dim = padded_dim(c);
    for (; i + 4 * LANES <= dim; i += 4 * LANES)
        if (c->format == FLOAT32) mix_dimensions(partial, weights, values, count, i, 4, FLOAT32);
        else if (c->format == FLOAT16) mix_dimensions(partial, weights, values, count, i, 4, FLOAT16);
        else mix_dimensions(partial, weights, values, count, i, 4, FLOAT8);
    for (; i < dim; i += LANES) mix_dimensions(partial, weights, values, count, i, 1, c->format);
}
