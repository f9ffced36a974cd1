/* The gates of MLPs that are not packed, and those on the outputs of DeltaNet's heads and of gated attention's. */
#include "pool.h"
#include "simd.h"

#define PARALLEL_FROM 16384 /* Values. Fewer are done before another thread could help. */

struct gating {
    float *out; /* [tokens, heads, dim], like x */
    const float *x, *gates, *norm;
    int heads, dim, token_stride, head_stride; /* The strides are those of the gates. */
    float eps;
};

static void gate_task(const void *argument, int begin, int end) {
    const struct gating *job = argument;
    for (size_t token = begin; token < (size_t)end; token++)
        for (int head = 0, dim = job->dim; head < job->heads; head++) {
            size_t at = (token * job->heads + head) * dim;
            const float *gates = job->gates + token * job->token_stride + head * job->head_stride;
            float *out = job->out + at;
            if (job->norm) rms_norm(out, job->x + at, job->norm, dim, job->eps);
            for (int i = 0; i < dim; i += LANES) {
                vec gate = load_some(gates + i, dim - i, 0), value = load_some(out + i, dim - i, 0);
                store_some(out + i, (job->norm ? value * gate : value) / (1.0f + exp_vec(-gate)), dim - i);
            }
        }
}

static void gate(const struct gating *job, int tokens) {
    if ((size_t)tokens * job->heads * job->dim < PARALLEL_FROM) gate_task(job, 0, tokens);
    else parallel_for(tokens, gate_task, job);
}

/* Each head of x normalized, times silu(gates). */
void normalize_gated(float *out, const float *x, int tokens, int heads, int dim, const float *gates, int stride,
                     const float *norm, float eps) {
    gate(&(struct gating){out, x, gates, norm, heads, dim, stride, dim, eps}, tokens);
}

/* Copies rows of `width` in which each query head is followed by its gates, and leaves those out. */
void drop_gates(float *out, const float *qkv, int tokens, int width, int heads, int dim) {
    size_t rest = width - 2 * heads * dim;
    for (int token = 0; token < tokens; token++, out += rest, qkv += rest) {
        for (int head = 0; head < heads; head++, out += dim, qkv += 2 * dim) memcpy(out, qkv, dim * sizeof(float));
        memcpy(out, qkv, rest * sizeof(float));
    }
}

/* Multiplies attention's output by the sigmoids of those gates. */
void apply_gates(float *out, const float *qkv, int tokens, int width, int heads, int dim) {
    gate(&(struct gating){out, out, qkv + dim, NULL, heads, dim, width, 2 * dim}, tokens);
}

/* out = silu(gates) * values */
void gate_values(float *out, const float *gates, const float *values, int count) {
    for (int i = 0; i < count; i += LANES) {
        vec g = load_some(gates + i, count - i, 0);
        store_some(out + i, g / (1.0f + exp_vec(-g)) * load_some(values + i, count - i, 0), count - i);
    }
}
