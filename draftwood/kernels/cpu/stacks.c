/* Products with matrices that stay as a checkpoint stores them: experts, and quantized layers.
 *
 * A task unpacks a few rows into the first-level cache and multiplies them with every input that chose their matrix,
 * so each weight is read from memory once however many tokens use it.
 */
#include "matrix.h"
#include "pool.h"

#define ROWS 4

struct stack {
    const char *codes, *scales;
    const float *multipliers;
    int count, rows, columns, coding, format, scale_format, block_rows, block_columns;
};

struct products {
    const struct stack *stack;
    const float *x;
    float *out;
    const int *chosen, *starts, *order; /* The matrices in use, and for each its part of the outputs in `order`. */
    int repeats, strips;
};

INLINE __m256 eight_nibbles(const char *at, int coding) {
    uint32_t word;
    memcpy(&word, at, sizeof word);
    __m256i nibbles = _mm256_srlv_epi32(_mm256_set1_epi32(word), _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
    if (coding == INT4) return _mm256_cvtepi32_ps(_mm256_and_si256(nibbles, _mm256_set1_epi32(15))) - 8.0f;
    __m256 magnitudes = _mm256_permutevar8x32_ps(_mm256_setr_ps(0, 0.5f, 1, 1.5f, 2, 3, 4, 6), nibbles);
    return _mm256_or_ps(magnitudes, _mm256_and_ps((__m256)_mm256_slli_epi32(nibbles, 28), _mm256_set1_ps(-0.0f)));
}

INLINE float one_nibble(const char *codes, int column, int coding) {
    char byte[4] = {codes[column / 2] >> 4 * (column % 2)};
    return eight_nibbles(byte, coding)[0];
}

INLINE void unpack_floats(float *out, const char *items, int begin, int end, float scale, int format) {
    int i = begin;
    for (; i + LANES <= end; i += LANES) store(out + i, load_as(items + i * item_bytes(format), format) * scale);
    for (; i < end; i++) out[i] = item_at(items, i, format) * scale;
}

INLINE void unpack_bytes(float *restrict out, const uint8_t *restrict codes, int begin, int end, float scale) {
    for (int i = begin; i < end; i++) out[i] = (codes[i] - 128) * scale;
}

INLINE void unpack_nibbles(float *out, const char *codes, const float *scales, int columns, int block, int coding) {
    int i = 0;
    for (const float *scale = scales; block % 8 == 0 && i + block <= columns; scale++)
        for (int end = i + block; i < end; i += 8)
            _mm256_storeu_ps(out + i, eight_nibbles(codes + i / 2, coding) * *scale);
    for (; i < columns; i++) out[i] = one_nibble(codes, i, coding) * scales[i / block];
}

/* `scales` is room for one float a column. */
static void unpack_row(float *out, float *scales, const struct stack *s, size_t matrix, size_t row) {
    int columns = s->columns, block = MIN(s->block_columns, columns), blocks = CEIL_DIV(columns, block);
    size_t row_bytes = s->coding < NVFP4 ? columns * item_bytes(s->format) : CEIL_DIV(columns, 2);
    const char *codes = s->codes + (matrix * s->rows + row) * row_bytes;
    if (!s->scales) return unpack_floats(out, codes, 0, columns, 1, s->format);
    size_t block_row = matrix * CEIL_DIV(s->rows, s->block_rows) + row / s->block_rows;
    const char *stored = s->scales + block_row * blocks * item_bytes(s->scale_format);
    unpack_floats(scales, stored, 0, blocks, s->multipliers ? s->multipliers[matrix] : 1, s->scale_format);
    if (s->coding == NVFP4 && block == 16) unpack_nibbles(out, codes, scales, columns, 16, NVFP4);
    else if (s->coding == INT4 && block == 32) unpack_nibbles(out, codes, scales, columns, 32, INT4);
    else if (s->coding == INT8) for (int i = 0; i < blocks; i++)
        unpack_bytes(out, (const uint8_t *)codes, i * block, MIN((i + 1) * block, columns), scales[i]);
    else if (s->coding != FP8) unpack_nibbles(out, codes, scales, columns, block, s->coding);
    else for (int i = 0; i < blocks; i++)
        unpack_floats(out, codes, i * block, MIN((i + 1) * block, columns), scales[i], FLOAT8);
}

INLINE void add(vec *sums, vec input, const float *weights, int stride) {
    UNROLL for (int r = 0; r < ROWS; r++) sums[r] = mul_add(input, load(weights + r * stride), sums[r]);
}

/* The rows of `weights`, which are padded with zeros, times one or two inputs. */
INLINE void dot(const struct products *p, const float *weights, int stride, int row, const int *outputs, const int n) {
    int columns = p->stack->columns, rows = p->stack->rows;
    const float *x[2];
    vec sums[2][ROWS] = {0};
    UNROLL for (int t = 0; t < n; t++) x[t] = p->x + (size_t)(outputs[t] / p->repeats) * columns;
    int i = 0;
    for (; i + LANES <= columns; i += LANES)
        UNROLL for (int t = 0; t < n; t++) add(sums[t], load(x[t] + i), weights + i, stride);
    if (i < columns)
        UNROLL for (int t = 0; t < n; t++) add(sums[t], load_some(x[t] + i, columns - i, 0), weights + i, stride);
    UNROLL for (int t = 0; t < n; t++) UNROLL for (int r = 0; r < ROWS; r++)
        if (row + r < rows) p->out[(size_t)outputs[t] * rows + row + r] = sum_lanes(sums[t][r]);
}

static void multiply_strips(const void *job, int begin, int end) {
    const struct products *p = job;
    const struct stack *s = p->stack;
    int stride = CEIL_DIV(s->columns, LANES) * LANES;
    float *weights = scratch(SCRATCH_TASK, (ROWS + 1) * stride * sizeof(float)), *scales = weights + ROWS * stride;
    memset(weights, 0, ROWS * stride * sizeof(float));
    for (int task = begin; task < end; task++) {
        int matrix = p->chosen[task / p->strips], row = task % p->strips * ROWS, at = p->starts[matrix];
        for (int r = 0; r < ROWS && row + r < s->rows; r++)
            unpack_row(weights + r * stride, scales, s, matrix, row + r);
        for (; at + 2 <= p->starts[matrix + 1]; at += 2) dot(p, weights, stride, row, p->order + at, 2);
        if (at < p->starts[matrix + 1]) dot(p, weights, stride, row, p->order + at, 1);
    }
}

/* out[i] = matrix choices[i], or the first, times x[i / repeats], for i below `count`. */
void multiply_stack(const struct stack *s, float *out, const float *x, const int32_t *choices, int count, int repeats) {
    int *starts = scratch(SCRATCH_JOB, (2 * s->count + 1 + count) * sizeof(int));
    int *chosen = starts + s->count + 1, *order = chosen + s->count;
    int used = sort_by_choice(starts, chosen, order, choices, count, s->count);
    struct products p = {s, x, out, chosen, starts, order, repeats, CEIL_DIV(s->rows, ROWS)};
    parallel_for(used * p.strips, multiply_strips, &p);
}
