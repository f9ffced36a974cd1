/* Runs dense layers one after another. Between calls from Python, memory and all threads but one would be idle. */
#include "attention.h"
#include "matrix.h"
#include "pool.h"

struct layer {
    const struct matrix *qkv, *out, *gate_up, *down;
    const struct cache *cache;
    const float *attention_norm, *q_norm, *k_norm, *mlp_norm;
    float eps;
};

/* `out` becomes the residual stream after `count` layers, of which there is at least one. */
void run_layers(const struct layer *layers, int count, const struct batch *b, float *out, const float *x,
                const float *rotary, int rotated) {
    size_t tokens = b->tokens;
    for (const struct layer *l = layers; l < layers + count; l++, x = out) {
        size_t mixed_floats = CEIL_DIV(tokens * l->out->in_features, LANES) * LANES;
        size_t wide_floats = tokens * MAX(l->qkv->out_features, l->gate_up->out_features);
        float *mixed = scratch(SCRATCH_PASS, (mixed_floats + wide_floats) * sizeof(float));
        float *wide = mixed + mixed_floats;
        int heads = l->out->in_features / l->cache->dim;
        linear(l->qkv, wide, x, tokens, l->attention_norm, l->eps, NULL);
        attend(l->cache, b, mixed, wide, heads, rotary, rotated, l->q_norm, l->k_norm, l->eps);
        linear(l->out, out, mixed, tokens, NULL, 0, x);
        linear(l->gate_up, wide, out, tokens, l->mlp_norm, l->eps, NULL);
        linear(l->down, out, wide, tokens, NULL, 0, out);
    }
}
