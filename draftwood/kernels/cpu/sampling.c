/* Grammar masks, penalties, noise, the best scores of a row, and exact filters, none of which sorts the vocabulary. */
#include "pool.h"
#include "simd.h"

void mask_logits(float *logits, int rows, int width, const uint8_t *table, int mask_bytes, const int32_t *choices,
                 int first_token) {
    for (size_t row = 0; row < (size_t)rows; row++) {
        if (choices[row] < 0) continue;
        const uint8_t *mask = table + (size_t)choices[row] * mask_bytes;
        for (int i = 0; i < width; i += LANES) {
            int token = first_token + i;
            uint32_t bits = 0;
            if (token / 8 + 4 <= mask_bytes) memcpy(&bits, mask + token / 8, 4);
            else memcpy(&bits, mask + token / 8, mask_bytes - token / 8);
            ivec legal = ((bits >> token % 8) >> lane_numbers() & 1) != 0;
            float *at = logits + row * width + i;
            store_some(at, choose(legal, load_some(at, width - i, 0), splat(-INFINITY)), width - i);
        }
    }
}

enum { IS_END = 1, IN_PROMPT = 2, ONE_USE = 4 };

struct penalizing {
    float *logits;
    const int32_t *history, *slots, *branches, *is_short;
    const float *bias, *terms;
    int width, depth;
};

INLINE float penalized(float logit, int32_t history, float bias, const float *terms, int is_short) {
    float factor = history >= IN_PROMPT ? terms[1] : 1, uses = history / ONE_USE;
    float shift = is_short && history & IS_END ? -INFINITY : bias - terms[2] * uses - terms[3] * (uses > 0);
    return (logit > 0 ? logit / factor : logit * factor) + shift;
}

static void penalize_rows(const void *job, int begin, int end) {
    const struct penalizing *p = job;
    for (size_t row = begin; row < (size_t)end; row++) {
        size_t slot = p->slots[row];
        const float *terms = p->terms + 4 * slot, *bias = p->bias + slot * (p->width + 1);
        const int32_t *history = p->history + slot * (p->width + 1), *branch = p->branches + row * p->depth;
        float *logits = p->logits + row * p->width, drafted[p->depth + 1];
        if (!terms[0]) continue;
        for (int d = 0; d < p->depth; d++) {
            int at = branch[d], uses = 0;
            if (at == p->width) continue;
            for (int other = 0; other < p->depth; other++) uses += branch[other] == at;
            drafted[d] = penalized(logits[at], history[at] + uses * ONE_USE, bias[at], terms, p->is_short[row]);
        }
        for (int i = 0; i < p->width; i += LANES) {
            if (i + LANES <= p->width && !any(((ivec)load(history + i) | (ivec)load(bias + i)) != 0)) continue;
            for (int at = i; at < MIN(p->width, i + LANES); at++)
                logits[at] = penalized(logits[at], history[at], bias[at], terms, p->is_short[row]);
        }
        for (int d = 0; d < p->depth; d++)
            if (branch[d] < p->width) logits[branch[d]] = drafted[d];
    }
}

void penalize(float *logits, int rows, int width, const int32_t *history, const float *bias, const float *terms,
              const int32_t *slots, const int32_t *branches, int depth, const int32_t *is_short) {
    struct penalizing p = {logits, history, slots, branches, is_short, bias, terms, width, depth};
    parallel_for(rows, penalize_rows, &p);
}

INLINE uvec mix(uvec x) {
    x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
    x = (x ^ (x >> 13)) * 0xC2B2AE35u;
    return x ^ (x >> 16);
}

/* The generator of noise.py, in three steps. */
INLINE vec uniform(uint64_t key, uvec tokens) {
    uvec bits = mix(mix(tokens ^ (uint32_t)key) ^ (uint32_t)(key >> 32));
    return (__builtin_convertvector((ivec)(bits >> 1), vec) + 0.5f) * 0x1p-31f;
}
INLINE vec exponential(vec u) {
    u = choose(u < 1.0f, u, splat(1 - 0x1p-24f));
    /* -log1p(-u): the second factor undoes the rounding of 1 - u. */
    vec rest = 1.0f - u;
    return choose(rest == 1.0f, u, log_vec(rest) * (u / (rest - 1.0f)));
}
INLINE vec gumbel(vec u) { return -log_vec(exponential(u)); }

/* More than gumbel(u), which is below -ln u. Read as an integer, a float lies on a chord below its logarithm. */
INLINE vec gumbel_bound(vec u) {
    return mul_add(__builtin_convertvector(0x3f800000 - (ivec)u, vec), splat(0.693147181f * 0x1p-23f), splat(0.001f));
}

struct ranking {
    const float *logits, *scales, *noise_scales;
    const int64_t *keys;
    const int32_t *token_ids;
    float *best, *log_totals;
    int32_t *tokens;
    int width, first_token, k;
};

#define CHUNK 64 /* Vectors */

/* A row's scores, padded with -inf to whole vectors. The noise is made in short loops over a chunk, since the steps of
 * one long loop would wait for each other. */
static void score_row(const struct ranking *r, size_t row, float *scores) {
    const float *logits = r->logits + row * r->width;
    float scale = r->scales[row], noise_scale = r->noise_scales[row];
    int width = r->width, whole = width / LANES * LANES;
    for (int i = 0; i < whole; i += LANES) store(scores + i, load(logits + i) * scale);
    store(scores + whole, load_some(logits + whole, width - whole, -INFINITY) * scale);
    for (int first = 0; noise_scale && first < width; first += CHUNK * LANES) {
        vec noise[CHUNK];
        int count = MIN(CHUNK, CEIL_DIV(width - first, LANES));
        for (int v = 0, i = first; v < count; v++, i += LANES) {
            uvec ids = lane_numbers() + (uint32_t)(r->first_token + i);
            if (r->token_ids) ids = (uvec)load_some((const float *)r->token_ids + i, width - i, 0);
            noise[v] = uniform(r->keys[row], ids);
        }
        for (int v = 0; v < count; v++) noise[v] = exponential(noise[v]);
        for (int v = 0, i = first; v < count; v++, i += LANES)
            store(scores + i, load(scores + i) - log_vec(noise[v]) * noise_scale);
    }
}

static void rank_rows(const void *job, int begin, int end) {
    const struct ranking *r = job;
    int width = r->width, k = r->k;
    float *scores = scratch(SCRATCH_TASK, (width + LANES) * sizeof(float));
    for (size_t row = begin; row < (size_t)end; row++) {
        float *best = r->best + row * k;
        int32_t *tokens = r->tokens + row * k;
        for (int j = 0; j < k; j++) best[j] = -INFINITY, tokens[j] = r->first_token + j;
        score_row(r, row, scores);
        for (int i = 0, found = 0; i < width; i += LANES) {
            if (found == k) {
                vec least = splat(best[k - 1]);
                while (i < width && !any(load(scores + i) > least)) i += LANES;
            }
            for (int at = i; at < MIN(width, i + LANES); at++) {
                if (found == k && !(scores[at] > best[k - 1])) continue;
                int j = found < k ? found++ : k - 1;
                for (; j > 0 && scores[at] > best[j - 1]; j--) best[j] = best[j - 1], tokens[j] = tokens[j - 1];
                best[j] = scores[at], tokens[j] = r->first_token + at;
            }
        }
        vec total = splat(0), shift = splat(best[0]);
        for (int i = 0; i < width; i += LANES) total += exp_vec(load(scores + i) - shift);
        r->log_totals[row] = best[0] == -INFINITY ? -INFINITY : best[0] + logf(sum_lanes(total));
    }
}

void top_scores(float *best, int32_t *tokens, float *log_totals, const float *logits, int rows, int width,
                const float *scales, const float *noise_scales, const int64_t *keys, const int32_t *token_ids,
                int first_token, int k) {
    struct ranking r = {logits, scales, noise_scales, keys, token_ids, best, log_totals, tokens, width, first_token, k};
    parallel_for(rows, rank_rows, &r);
}

#define BLOCK (4 * LANES)

/* The first of `top_scores`. Few tokens can beat the best so far, and only those get their exact noise. */
INLINE void choose_in_row(const struct ranking *r, size_t row, const int is_noisy) {
    const float *logits = r->logits + row * r->width;
    float scale = r->scales[row], noise_scale = r->noise_scales[row], best = -INFINITY, last[BLOCK];
    int width = r->width, chosen = 0;
    uint64_t key = r->keys[row];
    uvec tokens = lane_numbers() + (uint32_t)r->first_token;
    for (int first = 0; first < width; first += BLOCK) {
        const float *block = logits + first;
        if (first + BLOCK > width) {
            for (int i = 0; i < BLOCK; i++) last[i] = first + i < width ? block[i] : -INFINITY;
            block = last;
        }
        vec scores[BLOCK / LANES], u[BLOCK / LANES], most = splat(-INFINITY);
        UNROLL for (int v = 0; v < BLOCK / LANES; v++, tokens += LANES) {
            vec bound = scores[v] = load(block + v * LANES) * scale;
            if (is_noisy) bound += gumbel_bound(u[v] = uniform(key, tokens)) * noise_scale;
            most = maximum(bound, most);
        }
        if (!any(most > best)) continue;
        UNROLL for (int v = 0; v < BLOCK / LANES; v++) {
            vec exact = is_noisy ? scores[v] + gumbel(u[v]) * noise_scale : scores[v];
            for (int lane = 0; any(exact > best); lane++)
                if (exact[lane] > best) best = exact[lane], chosen = first + v * LANES + lane;
        }
    }
    r->best[row] = best, r->tokens[row] = r->first_token + chosen;
}

static void choose_in_rows(const void *job, int begin, int end) {
    const struct ranking *r = job;
    for (int row = begin; row < end; row++)
        if (r->noise_scales[row]) choose_in_row(r, row, 1);
        else choose_in_row(r, row, 0);
}

/* No noise scale is negative. */
void choose_tokens(float *best, int32_t *tokens, const float *logits, int rows, int width, const float *scales,
                   const float *noise_scales, const int64_t *keys, int first_token) {
    struct ranking r = {logits, scales, noise_scales, keys, NULL, best, NULL, tokens, width, first_token, 1};
    parallel_for(rows, choose_in_rows, &r);
}

/* The tokens that a row still keeps, by rising id. A rank is an integer that orders as the logit does. */
struct survivors {
    int32_t *tokens, *ranks;
    float *weights;
    int count;
};

/* The weight, or else the number, of the survivors above a rank. Short float sums feed a double, to stay exact. */
static double amount_above(const struct survivors *s, int32_t rank, int weighted) {
    double total = 0;
    for (int block = 0; block < s->count; block += 32 * LANES) {
        vec sum = splat(0);
        for (int i = block; i < MIN(s->count, block + 32 * LANES); i += LANES)
            sum += choose((ivec)load(s->ranks + i) > rank, weighted ? load(s->weights + i) : splat(1), splat(0));
        for (int lane = 0; lane < LANES; lane++) total += sum[lane];
    }
    return total;
}

INLINE void seal(struct survivors *s, int count) {
    s->count = count;
    for (int i = count; i < count + LANES; i++) s->ranks[i] = INT32_MIN;
}

/* Keep the fewest best survivors that amount to `wanted`, finding the last one's rank by bisection. */
static void keep_best(struct survivors *s, double wanted, int weighted) {
    int64_t low = INT32_MIN, high = INT32_MAX;
    while (low < high) {
        int64_t middle = (low + high) >> 1;
        if (amount_above(s, middle, weighted) < wanted) high = middle;
        else low = middle + 1;
    }
    double amount = amount_above(s, low, weighted);
    int kept = 0;
    for (int i = 0; i < s->count; i++) {
        if (s->ranks[i] < low || (s->ranks[i] == low && amount >= wanted)) continue;
        if (s->ranks[i] == low) amount += weighted ? s->weights[i] : 1;
        s->tokens[kept] = s->tokens[i], s->ranks[kept] = s->ranks[i], s->weights[kept++] = s->weights[i];
    }
    seal(s, kept);
}

struct filtering {
    float *logits;
    const float *scales, *top_p, *min_p;
    const int32_t *top_k;
    int width;
};

static void filter_rows(const void *job, int begin, int end) {
    const struct filtering *f = job;
    int width = f->width, room = width + LANES;
    int32_t *memory = scratch(SCRATCH_TASK, 3 * room * sizeof(int32_t));
    for (size_t row = begin; row < (size_t)end; row++) {
        struct survivors s = {memory, memory + room, (float *)(memory + 2 * room), 0};
        float *logits = f->logits + row * width;
        vec best = splat(-INFINITY);
        for (int i = 0; i < width; i += LANES) best = maximum(best, load_some(logits + i, width - i, -INFINITY));
        float shift = max_lane(best);
        for (int i = 0; i < width; i += LANES) {
            vec v = load_some(logits + i, width - i, -INFINITY) + 0.0f; /* The sum turns -0 into 0. */
            store(s.tokens + i, (vec)(lane_numbers() + (uint32_t)i));
            store(s.ranks + i, (vec)((ivec)v ^ (((ivec)v >> 31) & INT32_MAX)));
            store(s.weights + i, exp_vec((v - shift) * f->scales[row]));
        }
        seal(&s, width);
        if (f->top_k[row] < width) keep_best(&s, f->top_k[row], 0);
        if (f->top_p[row] < 1) keep_best(&s, MAX(f->top_p[row] * amount_above(&s, INT32_MIN, 1), 1e-30), 1);

        int next = 0;
        for (int i = 0; i < s.count; i++) {
            if (s.weights[i] < f->min_p[row]) continue;
            while (next < s.tokens[i]) logits[next++] = -INFINITY;
            next++;
        }
        while (next < width) logits[next++] = -INFINITY;
    }
}

void truncate_logits(float *logits, int rows, int width, const float *scales, const int32_t *top_k,
                     const float *top_p, const float *min_p) {
    parallel_for(rows, filter_rows, &(struct filtering){logits, scales, top_p, min_p, top_k, width});
}
