/* Matrix products on packed weights, with the norm before them and the bias, gate or residual after them.
 *
 * A matrix is a run of panels [in][2 * LANES], so reading it is one forward stream. A panel's two vectors are
 * neighbouring outputs, or the gate and up projections of the same outputs. In bfloat16 they share 32-bit words, and
 * a shift and a mask widen them. Each output is one chain of multiply-adds over the inputs, whatever the batch.
 *
 * Rows that fit one tile are bound by memory. Zen 3 reads a few streams faster than one, so with AVX2 spare registers
 * serve several distant panels at once; Zen 4, with AVX-512, is fastest on one stream that is fetched far ahead. More
 * rows are bound by arithmetic, and fetch the next panel behind it.
 */
#include "pool.h"
#include "simd.h"

#define PANEL (2 * LANES)
#define TILE_ROWS (LANES == 16 ? 12 : 6)  /* As many accumulators as the registers hold. */
#define BLOCK_BYTES (1 << 20)             /* Of inputs, that stay in cache while the weights stream past. */
#define AHEAD (LANES == 16 ? 4096 : 1024) /* Bytes by which a stream's prefetching leads. */
#define STREAMS(rows) (LANES == 16 ? 1 : MIN(4, TILE_ROWS / (rows)))

struct matrix {
    const char *weight;
    const float *bias; /* [panels][PANEL], or NULL */
    int out_features, in_features, gated, format;
};

struct product {
    const struct matrix *matrix;
    const float *x, *norm, *residual;
    float *tiles, *out; /* tiles: the inputs as [tile][in][rows of that tile] */
    int rows, tile_count;
    float eps;
};

INLINE size_t step_bytes(int format) { return PANEL * (format == FLOAT32 ? 4 : 2); }
static int panel_count(const struct matrix *m) { return CEIL_DIV(m->out_features, m->gated ? LANES : PANEL); }

/* Tiles are equally tall: two of four rows run faster than one of six and one of two. */
static int tile_start(const struct product *p, int tile) { return p->rows * tile / p->tile_count; }

INLINE void widen(const char *weights, int format, vec *first, vec *second) {
    if (format == BFLOAT16) {
        uvec words = (uvec)load(weights);
        *first = (vec)(words << 16), *second = (vec)(words & 0xffff0000);
    } else if (format == FLOAT16) {
        *first = load_half(weights), *second = load_half(weights + 2 * LANES);
    } else {
        *first = load(weights), *second = load(weights + 4 * LANES);
    }
}

INLINE void step(vec *sums, const float *x, const char *weights, const int rows, const int format) {
    vec a, b;
    widen(weights, format, &a, &b);
    UNROLL for (int r = 0; r < rows; r++) {
        vec input = splat(x[r]);
        sums[2 * r] = add_product(sums[2 * r], input, a);
        sums[2 * r + 1] = add_product(sums[2 * r + 1], input, b);
    }
}

/* out[streams][rows][2] = x [in][rows] times a panel of each stream. With a `pace`, it prefetches from `next`, that
 * many bytes for two inputs; without, along its own streams. */
INLINE void multiply(vec *out, const float *x, const char *const *panels, int in, const char *next, size_t pace,
                     const int rows, const int streams, const int format) {
    vec sums[2 * TILE_ROWS];
    const char *weights[TILE_ROWS];
    UNROLL for (int s = 0; s < streams; s++) weights[s] = panels[s];
    UNROLL for (int i = 0; i < 2 * rows * streams; i++) sums[i] = splat(0);
    size_t at = 0, bytes = step_bytes(format);
    for (int pairs = in / 2; pairs > 0; pairs--, next += pace) {
        UNROLL for (size_t line = 0; line < 2 * bytes; line += 64) {
            if (pace) __builtin_prefetch(next + line, 0, 3);
            else UNROLL for (int s = 0; s < streams; s++) __builtin_prefetch(weights[s] + at + line + AHEAD, 0, 0);
        }
        UNROLL for (int i = 0; i < 2; i++, x += rows, at += bytes)
            UNROLL for (int s = 0; s < streams; s++) step(sums + 2 * rows * s, x, weights[s] + at, rows, format);
    }
    if (in % 2) UNROLL for (int s = 0; s < streams; s++) step(sums + 2 * rows * s, x, weights[s] + at, rows, format);
    UNROLL for (int i = 0; i < 2 * rows * streams; i++) out[i] = sums[i];
}

typedef void multiply_fn(vec *out, const float *x, const char *const *panels, int in, const char *next, size_t pace);
#define VARIANT(rows, format)                                                                                     \
    static void multiply_##rows##_##format(vec *out, const float *x, const char *const *panels, int in,           \
                                           const char *next, size_t pace) {                                       \
        if (pace) multiply(out, x, panels, in, next, pace, rows, 1, format);                                      \
        else multiply(out, x, panels, in, NULL, 0, rows, STREAMS(rows), format);                                  \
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

INLINE void emit(const struct product *p, int row, int column, vec y) {
    size_t at = (size_t)row * p->matrix->out_features + column;
    int count = p->matrix->out_features - column;
    store_some(p->out + at, p->residual ? y + load_some(p->residual + at, count, 0) : y, count);
}

static void finish(const struct product *p, int panel, int row, vec first, vec second) {
    const float *bias = p->matrix->bias;
    if (bias) first += load(bias + panel * PANEL), second += load(bias + panel * PANEL + LANES);
    if (p->matrix->gated) {
        emit(p, row, panel * LANES, first / (1.0f + exp_vec(-first)) * second);
    } else {
        emit(p, row, panel * PANEL, first);
        emit(p, row, panel * PANEL + LANES, second);
    }
}

static void stream_panels(const void *job, int begin, int end) {
    const struct product *p = job;
    int in = p->matrix->in_features, format = p->matrix->format, rows = p->rows;
    int count = panel_count(p->matrix), streams = STREAMS(rows), gap = CEIL_DIV(count, streams);
    for (int first = begin; first < end; first++) {
        const char *panels[TILE_ROWS];
        vec sums[2 * TILE_ROWS];
        for (int s = 0, panel = first; s < streams; s++, panel += gap) /* A stream that has run out repeats the first. */
            panels[s] = p->matrix->weight + (panel < count ? panel : first) * (in * step_bytes(format));
        multipliers[rows - 1][format](sums, p->tiles, panels, in, NULL, 0);
        for (int panel = first, i = 0; panel < count; panel += gap)
            for (int r = 0; r < rows; r++, i += 2) finish(p, panel, r, sums[i], sums[i + 1]);
    }
}

static void multiply_panels(const void *job, int begin, int end) {
    const struct product *p = job;
    int in = p->matrix->in_features, format = p->matrix->format;
    size_t panel_bytes = in * step_bytes(format), pace = CEIL_DIV(2 * step_bytes(format), p->tile_count);
    for (int panel = begin; panel < end; panel++) {
        const char *weights = p->matrix->weight + panel * panel_bytes;
        for (int tile = 0; tile < p->tile_count; tile++) {
            /* The tiles share out the next panel, so memory stays busy behind all of them. */
            const char *next = weights + panel_bytes + panel_bytes * tile / p->tile_count;
            int row = tile_start(p, tile), rows = tile_start(p, tile + 1) - row;
            vec sums[2 * TILE_ROWS];
            multipliers[rows - 1][format](sums, p->tiles + (size_t)row * in, &weights, in, next, pace);
            for (int r = 0; r < rows; r++) finish(p, panel, row + r, sums[2 * r], sums[2 * r + 1]);
        }
    }
}

static void arrange_tiles(const void *job, int begin, int end) {
    const struct product *p = job;
    int in = p->matrix->in_features;
    float *normed = scratch(SCRATCH_TASK, in * sizeof(float));
    for (int tile = begin; tile < end; tile++) {
        int row = tile_start(p, tile), rows = tile_start(p, tile + 1) - row;
        for (int r = 0; r < rows; r++) {
            const float *x = p->x + (size_t)(row + r) * in;
            if (p->norm) rms_norm(normed, x, p->norm, in, p->eps), x = normed;
            float *column = p->tiles + (size_t)row * in + r;
            for (int i = 0; i < in; i++) column[i * rows] = x[i];
        }
    }
}

void linear(const struct matrix *m, float *out, const float *x, int rows, const float *norm, float eps,
            const float *residual) {
    size_t in = m->in_features, width = m->out_features;
    int block = MAX(8, BLOCK_BYTES / (TILE_ROWS * in * sizeof(float))) * TILE_ROWS;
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

/* Where a panel's vector `half` keeps its `lane` within one input's step, in elements. */
INLINE int place(int format, int half, int lane) { return format == BFLOAT16 ? 2 * lane + half : half * LANES + lane; }

struct packing {
    const struct matrix *matrix;
    const void *source;
};

static void pack_panels(const void *job, int begin, int end) {
    const struct packing *p = job;
    const struct matrix *m = p->matrix;
    size_t in = m->in_features;
    for (int panel = begin; panel < end; panel++)
        for (int column = 0; column < PANEL; column++) {
            int half = column / LANES, lane = column % LANES;
            int output = m->gated ? panel * LANES + lane : panel * PANEL + column;
            if (output >= m->out_features) continue;
            size_t from = (output + (m->gated ? half * m->out_features : 0)) * in;
            size_t to = panel * in * PANEL + place(m->format, half, lane);
            if (m->format == FLOAT32)
                for (size_t i = 0; i < in; i++) ((float *)m->weight)[to + i * PANEL] = ((float *)p->source)[from + i];
            else
                for (size_t i = 0; i < in; i++) ((short *)m->weight)[to + i * PANEL] = ((short *)p->source)[from + i];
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
        if (row < 0 || row >= m->out_features) {
            memset(out, 0, in * sizeof(float));
            continue;
        }
        const char *weights = m->weight + row / PANEL * in * step_bytes(m->format);
        for (size_t i = 0; i < in; i++) {
            vec halves[2];
            widen(weights + i * step_bytes(m->format), m->format, &halves[0], &halves[1]);
            out[i] = halves[row % PANEL / LANES][row % LANES];
        }
    }
}
