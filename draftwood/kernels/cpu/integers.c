/* Matrix products on 8- and 4-bit weights, with inputs that are rounded to 8 bits for each token and group.
 *
 * A panel is [groups][words][PANEL] of 32-bit words, each group followed by its [PANEL] scales. A word holds one
 * output's codes for four inputs, or eight in 4 bits. A group's weights meet every row before the next group is read,
 * and the rows' sums stay in the first-level cache, so one loop serves any number of rows.
 *
 * A group's dot product is exact, and the groups are added in order. So a row gets the same bits in any batch.
 */
#include "matrix.h"
#include "pool.h"

#define WORDS (GROUP / 4)
#define HOLDS (LANES == 16)               /* Whether the registers hold a group's weights, which are unpacked once. */
#define TILE_ROWS 4                       /* Whose chains of dot products are interleaved. */
#define BLOCK_ROWS 128                    /* Whose sums stay in the first-level cache. */
#define STREAMS (LANES == 16 ? 1 : 2)     /* Distant panels that are read together. See linear.c. */
#define AHEAD (LANES == 16 ? 8192 : 1024) /* Bytes by which a stream's prefetching leads. */

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define HAS_VNNI 1
#else
#define HAS_VNNI 0
#endif

/* Keeps gcc from computing all of a tile's products first, and spilling them. */
#if LANES == 8 || defined(__AVX512F__)
#define IN_REGISTER(x) __asm__ volatile("" : "+v"(x))
#else
#define IN_REGISTER(x) (void)0
#endif

struct rounded { /* One token's group of inputs. */
    int32_t words[WORDS];
    float scale;
    int32_t offset; /* Cancels the constant that makes the weights' codes unsigned. */
};

struct block { /* Rows that meet one matrix: `rows` places from `first` on. */
    int matrix, first, rows;
};

struct products {
    const struct matrix *matrix;
    const float *x, *norm, *residual;
    float *out;
    float eps;
    struct rounded *inputs; /* [block][groups][rows of that block] */
    const struct block *blocks;
    const int *order, *block_of; /* For each place: its output, and its block. */
    int repeats;
};

INLINE int group_count(const struct matrix *m) { return CEIL_DIV(m->in_features, GROUP); }
INLINE size_t code_bytes(int coding) { return PANEL * GROUP / (coding == INT4 ? 2 : 1); }
INLINE size_t group_bytes(const struct matrix *m) { return code_bytes(m->coding) + PANEL * item_bytes(m->format); }

#if LANES == 16 && defined(__AVX512F__)
#define LANEWISE(name, a, b) (ivec) _mm512_##name((__m512i)(a), (__m512i)(b))
#elif LANES == 8
#define LANEWISE(name, a, b) (ivec) _mm256_##name((__m256i)(a), (__m256i)(b))
#else
#define LANEWISE(name, a, b)                                                                       \
    ({                                                                                             \
        union { ivec whole; __m256i half[2]; } left = {a}, right = {b};                            \
        for (int h = 0; h < 2; h++) left.half[h] = _mm256_##name(left.half[h], right.half[h]);     \
        left.whole;                                                                                \
    })
#endif

/* As a float, because Zen 3 gives the broadcast of an integer to one of its arithmetic units. */
INLINE ivec splat_word(const int32_t *word) { return (ivec)splat(*(const float *)word); }
INLINE ivec add_halves(ivec shorts) { return LANEWISE(madd_epi16, shorts, (ivec){0} + 0x10001); }

/* Without VNNI, a lane sums nibbles in its two 16-bit halves, which a whole group's products fit. */
INLINE int sums_in_halves(int coding) { return !HAS_VNNI && coding == INT4; }

/* sum + the products of a lane's four unsigned `codes` and signed `inputs` */
INLINE ivec add_dots(ivec sum, ivec codes, ivec inputs, const int coding) {
#if HAS_VNNI
    __asm__(
#if LANES == 8
        "%{vex%} "
#endif
        "vpdpbusd %2, %1, %0"
        : "+v"(sum)
        : "v"(codes), "v"(inputs));
#else
    ivec pairs = LANEWISE(maddubs_epi16, codes, inputs);
    sum = sums_in_halves(coding) ? LANEWISE(add_epi16, sum, pairs) : sum + add_halves(pairs);
    IN_REGISTER(sum);
#endif
    return sum;
}

INLINE ivec unpack(const char *group, int word, int half, const int coding) {
    uvec stored = (uvec)load(group + (coding == INT4 ? word / 2 : word) * PANEL * 4 + half * sizeof(vec));
    return (ivec)(coding == INT4 ? stored >> 4 * (word % 2) & 0x0f0f0f0f : stored);
}

/* sums[rows][2] += a group's weights times its inputs. `held` is those weights as [WORDS][2], if they are. */
INLINE void add_tile(vec *sums, const struct rounded *x, const char *group, const ivec *held, const vec *scales,
                     const int rows, const int coding) {
    ivec dots[TILE_ROWS][2], weights[2];
    UNROLL for (int word = 0; word < WORDS; word++) {
        if (!HOLDS) __asm__ volatile("" : "+r"(group)); /* Or gcc unpacks them once after all, and spills them. */
        UNROLL for (int v = 0; v < 2; v++) {
            weights[v] = HOLDS ? held[2 * word + v] : unpack(group, word, v, coding);
            if (!HOLDS) IN_REGISTER(weights[v]);
        }
        UNROLL for (int r = 0; r < rows; r++) {
            ivec inputs = splat_word(&x[r].words[word]);
            if (word == 0) dots[r][0] = dots[r][1] = splat_word(&x[r].offset);
            UNROLL for (int v = 0; v < 2; v++) dots[r][v] = add_dots(dots[r][v], weights[v], inputs, coding);
        }
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < 2; v++) {
            vec dot = __builtin_convertvector(sums_in_halves(coding) ? add_halves(dots[r][v]) : dots[r][v], vec);
            sums[2 * r + v] = mul_add(dot * x[r].scale, scales[v], sums[2 * r + v]);
        }
}

/* sums[rows][2] += a group's weights times its inputs */
INLINE void add_group(vec *sums, const struct rounded *x, const char *group, int format, int rows, const int coding) {
    UNROLL for (size_t line = 0; line <= code_bytes(coding); line += 64) PREFETCH_WEIGHTS(group + line + AHEAD, 0);
    ivec held[2 * WORDS];
    vec scales[2];
    if (HOLDS) UNROLL for (int i = 0; i < 2 * WORDS; i++) held[i] = unpack(group, i / 2, i % 2, coding);
    UNROLL for (int v = 0; v < 2; v++) {
        const char *stored = group + code_bytes(coding);
        scales[v] = __builtin_expect(format == BFLOAT16, 1) ? load_as(stored + v * 2 * LANES, BFLOAT16)
                    : format == FLOAT16                     ? load_half(stored + v * 2 * LANES)
                                                            : load(stored + v * 4 * LANES);
    }
    int r = 0;
    for (; r + TILE_ROWS <= rows; r += TILE_ROWS) add_tile(sums + 2 * r, x + r, group, held, scales, TILE_ROWS, coding);
    UNROLL for (int left = 1; left < TILE_ROWS; left++)
        if (rows - r == left) add_tile(sums + 2 * r, x + r, group, held, scales, left, coding);
}

/* sums[streams][rows][2] = x [groups][rows] times the panel at `group`, and those that follow it at steps of `gap` */
INLINE void multiply(vec *sums, const struct rounded *x, const struct matrix *m, const char *group, size_t gap,
                     int streams, int rows, const int coding) {
    size_t stride = group_bytes(m);
    memset(sums, 0, streams * 2 * rows * sizeof(vec));
    for (int groups = group_count(m), format = m->format; groups > 0; groups--, group += stride, x += rows)
        for (int s = 0; s < streams; s++) add_group(sums + s * 2 * rows, x, group + s * gap, format, rows, coding);
}

INLINE int stream_length(const struct matrix *m) { return CEIL_DIV(panel_count(m), STREAMS); }

static void multiply_panels(const void *job, int begin, int end) {
    const struct products *p = job;
    const struct matrix *m = p->matrix;
    size_t panels = panel_count(m), length = stream_length(m), panel_bytes = group_count(m) * group_bytes(m);
    vec sums[STREAMS * 2 * BLOCK_ROWS];
    for (int task = begin; task < end; task++) {
        struct block block = p->blocks[task / length];
        int first = task % length, streams = STREAMS == 1 ? 1 : CEIL_DIV(panels - first, length), rows = block.rows;
        const char *weights = m->weight + (block.matrix * panels + first) * panel_bytes;
        const struct rounded *x = p->inputs + (size_t)block.first * group_count(m);
        if (m->coding == INT4) multiply(sums, x, m, weights, length * panel_bytes, streams, rows, INT4);
        else multiply(sums, x, m, weights, length * panel_bytes, streams, rows, INT8);
        for (int s = 0; s < streams; s++)
            for (int r = 0, panel = first + s * length; r < rows; r++)
                finish(m, p->out, p->residual, p->order[block.first + r], panel, sums + 2 * (s * rows + r));
    }
}

/* As integers, sizes keep their order, and a NaN is the largest. So it reaches the outputs by the scale. */
INLINE __m256i widen_range(__m256i sizes, __m256 values) {
    return _mm256_max_epi32(sizes, (__m256i)_mm256_andnot_ps(_mm256_set1_ps(-0.0f), values));
}

/* In 4 bits, a word's low nibbles meet the even ones of its eight inputs, and its high nibbles the odd ones.
 *
 * Without VNNI, the products of two neighbours are added in 16 bits. For whole bytes to fit, the scale also keeps the
 * sum of those inputs within 128. That costs a little precision, and is a third faster than moving signs about.
 */
INLINE void round_group(struct rounded *out, const float *x, int coding) {
    __m256 values[4];
    __m256i sizes = _mm256_setzero_si256();
    UNROLL for (int i = 0; i < 4; i++) sizes = widen_range(sizes, values[i] = _mm256_loadu_ps(x + 8 * i));
    if (!HAS_VNNI && coding == INT8)
        UNROLL for (int i = 0; i < 4; i += 2) sizes = widen_range(sizes, _mm256_hadd_ps(values[i], values[i + 1]));
    __m128i largest = _mm_max_epi32(_mm256_castsi256_si128(sizes), _mm256_extracti128_si256(sizes, 1));
    largest = _mm_max_epi32(largest, _mm_shuffle_epi32(largest, 0x4e));
    float size = ((__m128)_mm_max_epi32(largest, _mm_shuffle_epi32(largest, 0xb1)))[0];
    __m256 factor = _mm256_set1_ps(size > 1e-30f ? 127 / size : 0);
    __m256i codes[4];
    UNROLL for (int i = 0; i < 4; i++) codes[i] = _mm256_cvtps_epi32(values[i] * factor);
    __m256i packed = _mm256_packs_epi16(_mm256_packs_epi32(codes[0], codes[1]), _mm256_packs_epi32(codes[2], codes[3]));
    packed = _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    if (coding == INT4) {
        __m128i evens_first = _mm_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
        packed = _mm256_shuffle_epi8(packed, _mm256_broadcastsi128_si256(evens_first));
    }
    _mm256_storeu_si256((__m256i *)out->words, packed);
    __m256i sums = _mm256_sad_epu8(packed ^ _mm256_set1_epi8(-128), _mm256_setzero_si256());
    __m128i halves = _mm256_castsi256_si128(sums) + _mm256_extracti128_si256(sums, 1);
    out->scale = size / 127;
    int offset = (128 * GROUP - (int)(halves[0] + halves[1])) * (coding == INT4 ? 8 : 128);
    out->offset = sums_in_halves(coding) ? (uint16_t)(offset / 2) * 0x10001u : (uint32_t)offset;
}

static void round_inputs(const void *job, int begin, int end) {
    const struct products *p = job;
    size_t in = p->matrix->in_features, groups = group_count(p->matrix);
    float *padded = scratch(SCRATCH_TASK, groups * GROUP * sizeof(float));
    memset(padded + in, 0, (groups * GROUP - in) * sizeof(float));
    for (int place = begin; place < end; place++) {
        const float *x = p->x + p->order[place] / p->repeats * in;
        if (p->norm) rms_norm(padded, x, p->norm, in, p->eps), x = padded;
        else if (in % GROUP) x = memcpy(padded, x, in * sizeof(float));
        struct block block = p->blocks[p->block_of[place]];
        struct rounded *out = p->inputs + block.first * groups + (place - block.first);
        for (size_t group = 0; group < groups; group++)
            round_group(out + group * block.rows, x + group * GROUP, p->matrix->coding);
    }
}

static void run(struct products p, const int32_t *choices, int count) {
    const struct matrix *m = p.matrix;
    size_t inputs = (size_t)count * group_count(m), most_blocks = m->count + count / BLOCK_ROWS;
    size_t index_bytes = most_blocks * sizeof *p.blocks + (2 * m->count + 1 + 2 * count) * sizeof(int);
    p.inputs = scratch(SCRATCH_JOB, inputs * sizeof *p.inputs + index_bytes);
    struct block *blocks = (struct block *)(p.inputs + inputs);
    int *starts = (int *)(blocks + most_blocks), *chosen = starts + m->count + 1;
    int *order = chosen + m->count, *block_of = order + count, block_count = 0;
    int used = sort_by_choice(starts, chosen, order, choices, count, m->count);
    for (int i = 0; i < used; i++)
        for (int first = starts[chosen[i]], end = starts[chosen[i] + 1]; first < end; block_count++) {
            int rows = CEIL_DIV(end - first, CEIL_DIV(end - first, BLOCK_ROWS));
            blocks[block_count] = (struct block){chosen[i], first, rows};
            while (rows--) block_of[first++] = block_count;
        }
    p.blocks = blocks, p.order = order, p.block_of = block_of;
    if (count < 8) round_inputs(&p, 0, count);
    else parallel_for(count, round_inputs, &p);
    parallel_for(block_count * stream_length(m), multiply_panels, &p);
}

void linear_integers(const struct matrix *m, float *out, const float *x, int rows, const float *norm, float eps,
                     const float *residual) {
    run((struct products){m, x, norm, residual, out, eps, .repeats = 1}, NULL, rows);
}

/* out[i] = matrix choices[i] times x[i / repeats], for i below `count`. */
void multiply_integers(const struct matrix *m, float *out, const float *x, const int32_t *choices, int count,
                       int repeats) {
    run((struct products){m, x, .out = out, .repeats = repeats}, choices, count);
}

/* For 8 bits alone, which is the least that a table gets. */
void embed_integers(const struct matrix *m, float *out, int row) {
    const char *group = m->weight + row / PANEL * group_count(m) * group_bytes(m);
    for (int first = 0; first < m->in_features; first += GROUP, group += group_bytes(m)) {
        float scale = item_at(group + code_bytes(INT8), row % PANEL, m->format);
        for (int i = 0; i < MIN(GROUP, m->in_features - first); i++)
            out[first + i] = ((uint8_t)group[(i / 4 * PANEL + row % PANEL) * 4 + i % 4] - 128) * scale;
    }
}
