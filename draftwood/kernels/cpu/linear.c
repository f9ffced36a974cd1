/* Matrix products on packed weights, with the norm before them and the bias, gate or residual after them.
 *
 * A matrix is a run of panels [in][2 * LANES], so reading it is one forward stream. A panel's two vectors are
 * neighbouring outputs, or the gate and up projections of the same outputs. In bfloat16 they share 32-bit words, and
 * a shift and a mask widen them. Each output is one chain of multiply-adds over the inputs, whatever the batch.
 */
#include "pool.h"
#include "simd.h"

#define PANEL (2 * LANES)
#define TILE_ROWS (LANES == 16 ? 12 : 6) /* As many accumulators as the registers hold. */
#define BLOCK_BYTES (1 << 20)            /* Of inputs, that stay in cache while the weights stream past. */
#define AHEAD 4096                       /* Bytes by which a lone tile's prefetching leads. */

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

INLINE void step(vec *first, vec *second, const float *x, const char *weights, const int rows, const int format) {
    vec a, b;
    widen(weights, format, &a, &b);
    UNROLL for (int r = 0; r < rows; r++) {
        vec input = splat(x[r]);
        first[r] = add_product(first[r], input, a);
        second[r] = add_product(second[r], input, b);
    }
}

/* sums[rows][2] = x [in][rows] times one panel. Meanwhile it prefetches from `ahead`, `pace` bytes for two inputs. */
INLINE void multiply(vec *sums, const float *x, const char *weights, int in, const char *ahead, size_t pace,
                     const int rows, const int format) {
    vec first[TILE_ROWS], second[TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++) first[r] = second[r] = splat(0);
    for (int pairs = in / 2; pairs > 0; pairs--, ahead += pace) {
        UNROLL for (size_t line = 0; line < 2 * step_bytes(format); line += 64) __builtin_prefetch(ahead + line, 0, 2);
        UNROLL for (int i = 0; i < 2; i++, x += rows, weights += step_bytes(format))
            step(first, second, x, weights, rows, format);
    }
    if (in % 2) step(first, second, x, weights, rows, format);
    UNROLL for (int r = 0; r < rows; r++) sums[2 * r] = first[r], sums[2 * r + 1] = second[r];
}

typedef void multiply_fn(vec *, const float *, const char *, int, const char *, size_t);
#define VARIANT(rows, format)                                                                                    \
    static void multiply_##rows##_##format(vec *s, const float *x, const char *w, int n, const char *a, size_t p) { \
        multiply(s, x, w, n, a, p, rows, format);                                                                \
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

static void multiply_panels(const void *job, int begin, int end) {
    const struct product *p = job;
    int in = p->matrix->in_features, format = p->matrix->format;
    size_t panel_bytes = in * step_bytes(format), pace = CEIL_DIV(2 * step_bytes(format), p->tile_count);
    for (int panel = begin; panel < end; panel++) {
        const char *weights = p->matrix->weight + panel * panel_bytes;
        for (int tile = 0; tile < p->tile_count; tile++) {
            /* Several tiles share out the fetching of the next panel, so memory stays busy behind all of them. */
            const char *ahead = weights + (p->tile_count == 1 ? AHEAD : panel_bytes + panel_bytes * tile / p->tile_count);
            int row = tile_start(p, tile), rows = tile_start(p, tile + 1) - row;
            vec sums[2 * TILE_ROWS];
            multipliers[rows - 1][format](sums, p->tiles + (size_t)row * in, weights, in, ahead, pace);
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
        parallel_for(panel_count(m), multiply_panels, &p);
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
