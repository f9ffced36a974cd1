/* Packed matrices, and what follows a product with one: the bias, the gate and the residual.
 *
 * A matrix is a run of panels, so reading it is one forward stream. A panel has two vectors of outputs, which are
 * neighbours, or the gate and up projections of the same outputs.
 */
#pragma once
#include "simd.h"

#define PANEL (2 * LANES)

/* With AVX-512, weights are fetched only as far as the second-level cache. On Zen 4, fetching them into the first holds
 * up the arithmetic, and made a pass over eight rows of 8-bit weights 40% slower. */
#define PREFETCH_WEIGHTS(address, locality) __builtin_prefetch(address, 0, LANES == 16 ? 2 : locality)

struct matrix {
    const char *weight;
    const float *bias; /* [panels][PANEL], or NULL */
    int count, out_features, in_features, gated;
    int coding, format; /* The format is that of the weights, or of their scales if they are integers. */
};

/* out = residual + matrix(norm(x)). The output may be the residual. */
void linear(const struct matrix *m, float *out, const float *x, int rows, const float *norm, float eps,
            const float *residual);
void linear_integers(const struct matrix *m, float *out, const float *x, int rows, const float *norm, float eps,
                     const float *residual);
void embed_integers(const struct matrix *m, float *out, int row);

INLINE int panel_count(const struct matrix *m) { return CEIL_DIV(m->out_features, m->gated ? LANES : PANEL); }

INLINE void emit(const struct matrix *m, float *out, const float *residual, size_t row, int column, vec y) {
    size_t at = row * m->out_features + column;
    int count = m->out_features - column;
    store_some(out + at, residual ? y + load_some(residual + at, count, 0) : y, count);
}

/* Writes one row's outputs from a panel's two sums. */
INLINE void finish(const struct matrix *m, float *out, const float *residual, size_t row, int panel, const vec *sums) {
    vec first = sums[0], second = sums[1];
    if (m->bias) first += load(m->bias + panel * PANEL), second += load(m->bias + panel * PANEL + LANES);
    if (m->gated) {
        emit(m, out, residual, row, panel * LANES, first / (1.0f + exp_vec(-first)) * second);
    } else {
        emit(m, out, residual, row, panel * PANEL, first);
        emit(m, out, residual, row, panel * PANEL + LANES, second);
    }
}

/* Sorts `count` outputs by their choice among `matrices`. Matrix i gets order[starts[i] : starts[i + 1]]. Returns the
 * number of matrices in use, which `chosen` lists. Without `choices`, all choose the first. */
INLINE int sort_by_choice(int *starts, int *chosen, int *order, const int32_t *choices, int count, int matrices) {
    int used = 0;
    memset(starts, 0, (matrices + 1) * sizeof(int));
    for (int i = 0; i < count; i++) starts[choices ? choices[i] : 0]++;
    for (int matrix = 0; matrix <= matrices; matrix++) {
        if (starts[matrix]) chosen[used++] = matrix;
        if (matrix) starts[matrix] += starts[matrix - 1];
    }
    for (int i = count - 1; i >= 0; i--) order[--starts[choices ? choices[i] : 0]] = i;
    return used;
}
