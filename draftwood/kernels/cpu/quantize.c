/* Rounds weights to 8 or 4 bits, with a bfloat16 scale for each group. `kernels/quantize.py` explains the search. */
#include "pool.h"
#include "simd.h"

struct rounding {
    uint8_t *codes;
    uint16_t *scales;
    const char *source;
    int columns, format, coding;
    const float *reaches; /* The codes to try for a group's largest value. */
    int tries;
};

INLINE vec nearest_code(vec x, float least, float most) {
    x = choose(x > most, splat(most), maximum(x, splat(least)));
    return x + 12582912.0f - 12582912.0f; /* Adding 1.5 * 2^23 leaves no fraction. */
}

/* The nearest bfloat16, and the even one on a tie, in each lane's low half. */
INLINE uvec bfloat16_bits(vec x) { return ((uvec)x + 0x7fff + ((uvec)x >> 16 & 1)) >> 16; }
INLINE vec size_of(vec x) { return (vec)((ivec)x & 0x7fffffff); }
INLINE vec inverse(vec x) { return choose(size_of(x) > 1e-30f, 1.0f / x, splat(0)); }

static vec best_scale(const struct rounding *r, const vec *values, vec largest) {
    vec unit = inverse(largest), best = splat(0), best_fit = splat(0);
    for (int try = 0; try < r->tries; try++) {
        vec products = splat(0), squares = splat(0);
        for (int i = 0; i < GROUP; i++) {
            vec share = values[i] * unit, code = nearest_code(share * -r->reaches[try], -8, 7);
            vec weighted = (size_of(share) + 0.25f) * code;
            products = mul_add(weighted, share, products), squares = mul_add(weighted, code, squares);
        }
        vec scale = products * inverse(squares), fit = scale * products;
        best = choose(fit > best_fit, scale, best), best_fit = maximum(fit, best_fit);
    }
    return best * largest;
}

/* Each lane takes one group of a row, so that nothing is summed across lanes. */
static void round_rows(const void *job, int begin, int end) {
    const struct rounding *r = job;
    int columns = r->columns, groups = CEIL_DIV(columns, GROUP), padded = CEIL_DIV(groups, LANES) * LANES * GROUP;
    int is_int4 = r->coding == INT4, row_bytes = is_int4 ? CEIL_DIV(columns, 2) : columns;
    float *x = scratch(SCRATCH_TASK, padded * (sizeof(float) + 1));
    uint8_t *codes = (uint8_t *)(x + padded);
    memset(x, 0, padded * sizeof(float));
    for (size_t row = begin; row < (size_t)end; row++) {
        const char *source = r->source + row * columns * item_bytes(r->format);
        int i = 0;
        for (; i + LANES <= columns; i += LANES) store(x + i, load_as(source + i * item_bytes(r->format), r->format));
        for (; i < columns; i++) x[i] = item_at(source, i, r->format);
        for (int first = 0; first < groups; first += LANES) {
            float columns_first[GROUP][LANES] __attribute__((aligned(64)));
            for (int lane = 0; lane < LANES; lane++)
                for (i = 0; i < GROUP; i++) columns_first[i][lane] = x[(first + lane) * GROUP + i];
            vec *values = (vec *)columns_first, largest = splat(0);
            for (i = 0; i < GROUP; i++) /* As an integer a NaN is the largest, so it is not lost. */
                largest = choose((ivec)size_of(values[i]) > (ivec)size_of(largest), values[i], largest);
            /* In 8 bits a scale is rounded up, so that no value is clipped. */
            uvec scales = is_int4 ? bfloat16_bits(best_scale(r, values, largest))
                                  : ((uvec)(size_of(largest) / 127.0f) + 0xffff) >> 16;
            vec factor = inverse((vec)(scales << 16));
            int per_word = is_int4 ? 8 : 4, words = GROUP / per_word, zero = is_int4 ? 8 : 128;
            for (int word = 0; word < words; word++) {
                uvec packed = {0};
                for (i = 0; i < per_word; i++) {
                    vec code = nearest_code(values[word * per_word + i] * factor, -zero, zero - 1);
                    packed |= (uvec)(__builtin_convertvector(code, ivec) + zero) << i * (32 / per_word);
                }
                for (int lane = 0; lane < LANES; lane++)
                    ((uint32_t *)codes)[(first + lane) * words + word] = packed[lane];
            }
            for (int lane = 0; lane < MIN(LANES, groups - first); lane++)
                r->scales[row * groups + first + lane] = scales[lane];
        }
        memcpy(r->codes + row * row_bytes, codes, row_bytes);
    }
}

void quantize(uint8_t *codes, uint16_t *scales, const void *source, int rows, int columns, int format, int coding,
              const float *reaches, int tries) {
    parallel_for(rows, round_rows, &(struct rounding){codes, scales, source, columns, format, coding, reaches, tries});
}
