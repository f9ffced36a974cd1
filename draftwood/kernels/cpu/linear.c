/* Matrix products on packed floating-point weights, with the norm before them.
 *
 * A panel is [steps][PANEL], and each output is one chain of multiply-adds over the steps, whatever the batch. A step
 * is one input. In bfloat16 a panel's two vectors share 32-bit words, and a shift and a mask widen them. With bfloat16
 * dot products a step is two inputs instead, which are rounded to bfloat16 and share a word, as their weights do.
 *
 * Rows that fit one tile are bound by memory. Zen 3 reads a few streams faster than one, so with AVX2 spare registers
 * serve several distant panels at once; Zen 4, with AVX-512, is fastest on one stream that is fetched far ahead. More
 * rows are bound by arithmetic, and fetch the next panel behind it.
 */
#include "matrix.h"
#include "pool.h"

#define TILE_ROWS (LANES == 16 ? 12 : 6)  /* As many accumulators as the registers hold. */
#define BLOCK_BYTES (1 << 20)             /* Of inputs, that stay in cache while the weights stream past. */
#define AHEAD (LANES == 16 ? 4096 : 1024) /* Bytes by which a stream's prefetching leads. */
#define STREAMS(rows) (LANES == 16 ? 1 : MIN(4, TILE_ROWS / (rows)))

#ifdef __AVX512BF16__
#define IN_PAIRS(format) ((format) == BFLOAT16)
#else
#define IN_PAIRS(format) 0
#endif

struct product {
    const struct matrix *matrix;
    const float *x, *norm, *residual;
    float *tiles, *out; /* tiles: the inputs as [tile][steps][rows of that tile] */
    int rows, tile_count;
    float eps;
};

INLINE size_t step_bytes(int format) { return PANEL * (IN_PAIRS(format) ? 4 : item_bytes(format)); }
INLINE int step_count(const struct matrix *m) { return CEIL_DIV(m->in_features, IN_PAIRS(m->format) ? 2 : 1); }

/* Tiles are equally tall: two of four rows run faster than one of six and one of two. */
static int tile_start(const struct product *p, int tile) { return p->rows * tile / p->tile_count; }

INLINE void widen(const char *weights, int format, vec *first, vec *second) {
    if (format == BFLOAT16 && !IN_PAIRS(format)) {
        uvec words = (uvec)load(weights);
        *first = (vec)(words << 16), *second = (vec)(words & 0xffff0000);
    } else if (format == FLOAT16) {
        *first = load_half(weights), *second = load_half(weights + 2 * LANES);
    } else {
        *first = load(weights), *second = load(weights + 4 * LANES);
    }
}

INLINE vec add_step(vec sum, vec input, vec weights, const int format) {
#ifdef __AVX512BF16__
    if (IN_PAIRS(format)) {
        __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(input), "v"(weights));
        return sum;
    }
#endif
    return add_product(sum, input, weights);
}

INLINE void step(vec *sums, const float *x, const char *weights, const int rows, const int format) {
    vec a, b;
    widen(weights, format, &a, &b);
    UNROLL for (int r = 0; r < rows; r++) {
        vec input = splat(x[r]);
        sums[2 * r] = add_step(sums[2 * r], input, a, format);
        sums[2 * r + 1] = add_step(sums[2 * r + 1], input, b, format);
    }
}

/* out[streams][rows][2] = x [steps][rows] times a panel of each stream. With a `pace`, it prefetches from `next`, that
 * many bytes for two steps; without, along its own streams. */
INLINE void multiply(vec *out, const float *x, const char *const *panels, int steps, const char *next, size_t pace,
                     const int rows, const int streams, const int format) {
    vec sums[2 * TILE_ROWS];
    const char *weights[TILE_ROWS];
    UNROLL for (int s = 0; s < streams; s++) weights[s] = panels[s];
    UNROLL for (int i = 0; i < 2 * rows * streams; i++) sums[i] = splat(0);
    size_t at = 0, bytes = step_bytes(format);
    for (int left = steps; left >= 2; left -= 2, next += pace) {
        UNROLL for (size_t line = 0; line < 2 * bytes; line += 64) {
            if (pace) PREFETCH_WEIGHTS(next + line, 3);
            else UNROLL for (int s = 0; s < streams; s++) PREFETCH_WEIGHTS(weights[s] + at + line + AHEAD, 0);
        }
        UNROLL for (int i = 0; i < 2; i++, x += rows, at += bytes)
            UNROLL for (int s = 0; s < streams; s++) step(sums + 2 * rows * s, x, weights[s] + at, rows, format);
    }
    if (steps % 2) UNROLL for (int s = 0; s < streams; s++) step(sums + 2 * rows * s, x, weights[s] + at, rows, format);
    UNROLL for (int i = 0; i < 2 * rows * streams; i++) out[i] = sums[i];
}

typedef void multiply_fn(vec *out, const float *x, const char *const *panels, int steps, const char *next, size_t pace);
#define VARIANT(rows, format)                                                                                     \
    static void multiply_##rows##_##format(vec *out, const float *x, const char *const *panels, int steps,        \
                                           const char *next, size_t pace) {                                       \
        if (pace) multiply(out, x, panels, steps, next, pace, rows, 1, format);                                   \
        else multiply(out, x, panels, steps, NULL, 0, rows, STREAMS(rows), format);                               \
    }
#define VARIANTS(rows) VARIANT(rows, FLOAT32) VARIANT(rows, FLOAT16) VARIANT(rows, BFLOAT16)
#define ENTRY(rows) {multiply_##rows##_FLOAT32, multiply_##rows##_FLOAT16, multiply_##rows##_BFLOAT16},
#if LANES == 16
#define EACH_HEIGHT(f) f(1) f(2) f(3) f(4) f(5) f(6) f(7) f(8) f(9) f(10) f(11) f(12)
#else
#define EACH_HEIGHT(f) f(1) f(2) f(3) f(4) f(5) f(6)
#endif
EACH_HEIGHT(VARIANTS)
static multiply_fn *const multipliers[TILE_ROWS][3] = {EACH_HEIGHT(ENTRY)};

static void stream_panels(const void *job, int begin, int end) {
    const struct product *p = job;
    int steps = step_count(p->matrix), format = p->matrix->format, rows = p->rows;
    int count = panel_count(p->matrix), streams = STREAMS(rows), gap = CEIL_DIV(count, streams);
    for (int first = begin; first < end; first++) {
        const char *panels[TILE_ROWS];
        vec sums[2 * TILE_ROWS];
        for (int s = 0, panel = first; s < streams; s++, panel += gap) /* One that has run out repeats the first. */
            panels[s] = p->matrix->weight + (panel < count ? panel : first) * (steps * step_bytes(format));
        multipliers[rows - 1][format](sums, p->tiles, panels, steps, NULL, 0);
        for (int panel = first, i = 0; panel < count; panel += gap)
            for (int r = 0; r < rows; r++, i += 2) finish(p->matrix, p->out, p->residual, r, panel, sums + i);
    }
}

static void multiply_panels(const void *job, int begin, int end) {
    const struct product *p = job;
    int steps = step_count(p->matrix), format = p->matrix->format;
    size_t panel_bytes = steps * step_bytes(format), pace = CEIL_DIV(2 * step_bytes(format), p->tile_count);
    for (int panel = begin; panel < end; panel++) {
        const char *weights = p->matrix->weight + panel * panel_bytes;
        for (int tile = 0; tile < p->tile_count; tile++) {
            /* The tiles share out the next panel, so memory stays busy behind all of them. */
            const char *next = weights + panel_bytes + panel_bytes * tile / p->tile_count;
            int row = tile_start(p, tile), rows = tile_start(p, tile + 1) - row;
            vec sums[2 * TILE_ROWS];
            multipliers[rows - 1][format](sums, p->tiles + (size_t)row * steps, &weights, steps, next, pace);
            for (int r = 0; r < rows; r++) finish(p->matrix, p->out, p->residual, row + r, panel, sums + 2 * r);
        }
    }
}

/* Rounds a row to bfloat16, with a zero after an odd one. It may do so in place. */
INLINE const float *pair_up(float *out, const float *x, int count) {
#ifdef __AVX512BF16__
    for (int i = 0; i < count; i += LANES)
        _mm256_storeu_si256((__m256i *)(out + i / 2), (__m256i)_mm512_cvtneps_pbh(load_some(x + i, count - i, 0)));
#endif
    return out;
}

static void arrange_tiles(const void *job, int begin, int end) {
    const struct product *p = job;
    int in = p->matrix->in_features, steps = step_count(p->matrix);
    float *buffer = scratch(SCRATCH_TASK, (in + LANES) * sizeof(float));
    for (int tile = begin; tile < end; tile++) {
        int row = tile_start(p, tile), rows = tile_start(p, tile + 1) - row;
        for (int r = 0; r < rows; r++) {
            const float *x = p->x + (size_t)(row + r) * in;
            if (p->norm) rms_norm(buffer, x, p->norm, in, p->eps), x = buffer;
            if (IN_PAIRS(p->matrix->format)) x = pair_up(buffer, x, in);
            float *column = p->tiles + (size_t)row * steps + r;
            for (int i = 0; i < steps; i++) column[i * rows] = x[i];
        }
    }
}

void linear(const struct matrix *m, float *out, const float *x, int rows, const float *norm, float eps,
            const float *residual) {
    if (m->coding != PLAIN) return linear_integers(m, out, x, rows, norm, eps, residual);
    size_t in = m->in_features, width = m->out_features;
    int block = MAX(8, BLOCK_BYTES / (TILE_ROWS * step_count(m) * sizeof(float))) * TILE_ROWS;
    for (int blocks = CEIL_DIV(rows, block), row = 0; blocks > 0; blocks--) {
        int count = CEIL_DIV(rows - row, blocks);
        struct product p = {
            .matrix = m, .x = x + row * in, .norm = norm, .eps = eps, .out = out + row * width,
            .residual = residual ? residual + row * width : NULL,
            .tiles = scratch(SCRATCH_JOB, count * in * sizeof(float)),
            .rows = count, .tile_count = CEIL_DIV(count, TILE_ROWS),
        };
        parallel_for(p.tile_count, arrange_tiles, &p);
        if (p.tile_count > 1) parallel_for(panel_count(m), multiply_panels, &p);
        else parallel_for(CEIL_DIV(panel_count(m), STREAMS(count)), stream_panels, &p);
        row += count;
    }
}

/* Where a matrix keeps a panel's weight for an input, in elements. A column is a lane of one of the two vectors. */
INLINE size_t place(const struct matrix *m, size_t panel, int column, size_t input) {
    size_t first = panel * step_count(m);
    if (IN_PAIRS(m->format)) return ((first + input / 2) * PANEL + column) * 2 + input % 2;
    return (first + input) * PANEL + (m->format == BFLOAT16 ? column % LANES * 2 + column / LANES : column);
}

struct packing {
    const struct matrix *matrix;
    const void *source;
};

static void pack_panels(const void *job, int begin, int end) {
    const struct packing *p = job;
    const struct matrix m = *p->matrix;
    size_t in = m.in_features;
    for (int panel = begin; panel < end; panel++)
        for (int column = 0; column < PANEL; column++) {
            int output = m.gated ? panel * LANES + column % LANES : panel * PANEL + column;
            if (output >= m.out_features) continue;
            size_t from = (output + (m.gated ? column / LANES * m.out_features : 0)) * in;
            const float *floats = (const float *)p->source + from;
            const short *halves = (const short *)p->source + from;
            if (m.format == FLOAT32)
                for (size_t i = 0; i < in; i++) ((float *)m.weight)[place(&m, panel, column, i)] = floats[i];
            else
                for (size_t i = 0; i < in; i++) ((short *)m.weight)[place(&m, panel, column, i)] = halves[i];
        }
}

/* Fill a zeroed matrix from row-major weights of the same format. */
void pack(const struct matrix *m, const void *source) {
    parallel_for(panel_count(m), pack_panels, &(struct packing){m, source});
}

/* Looks rows up in the packed matrix, so that a tied head and embedding are stored once. */
void embed(const struct matrix *m, float *out, const int32_t *tokens, int count, int first_token) {
    size_t in = m->in_features;
    for (int t = 0; t < count; t++, out += in) {
        int row = tokens[t] - first_token;
        if (row < 0 || row >= m->out_features) memset(out, 0, in * sizeof(float));
        else if (m->coding != PLAIN) embed_integers(m, out, row);
        else
            for (size_t i = 0; i < in; i++)
                out[i] = item_at(m->weight, place(m, row / PANEL, row % PANEL, i), m->format);
    }
}
