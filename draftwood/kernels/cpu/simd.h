/* Vectors of LANES floats. Every kernel is written once against this file and compiled for each instruction set.
 *
 * Multiply-adds are explicit and the compiler may not form its own, so a value's rounding never depends on which
 * unrolled variant computed it. That is what makes results independent of the batch, bit for bit.
 */
#pragma once
#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

#define GROUP 32 /* Integers that share a scale. */

enum format { FLOAT32, FLOAT16, BFLOAT16, FLOAT8 }; /* The last is E4M3. */
enum coding { PLAIN, FP8, INT8, NVFP4, INT4 };

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

#if LANES == 16 && defined(__AVX512F__)
INLINE vec splat(float x) { return _mm512_set1_ps(x); }
INLINE vec mul_add(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec load_half(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE uvec load_shorts(const void *p) { return (uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256(p)); }
INLINE int any(ivec mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask) != 0; }
#elif LANES == 8
INLINE vec splat(float x) { return _mm256_set1_ps(x); }
INLINE vec mul_add(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec load_half(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE uvec load_shorts(const void *p) { return (uvec)_mm256_cvtepu16_epi32(_mm_loadu_si128(p)); }
INLINE int any(ivec mask) { return _mm256_movemask_ps((__m256)mask) != 0; }
#else /* Sixteen lanes out of two AVX2 vectors: lets a machine without AVX-512 test that build's tiling. */
typedef union { vec whole; __m256 half[2]; } pair;
INLINE vec splat(float x) { return (pair){.half = {_mm256_set1_ps(x), _mm256_set1_ps(x)}}.whole; }
INLINE vec mul_add(vec a, vec b, vec c) {
    pair x = {a}, y = {b}, z = {c};
    for (int i = 0; i < 2; i++) z.half[i] = _mm256_fmadd_ps(x.half[i], y.half[i], z.half[i]);
    return z.whole;
}
INLINE vec load_half(const void *p) {
    pair x;
    for (int i = 0; i < 2; i++) x.half[i] = _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)p + i));
    return x.whole;
}
INLINE uvec load_shorts(const void *p) {
    uvec x;
    for (int i = 0; i < LANES; i++) x[i] = ((const uint16_t *)p)[i];
    return x;
}
INLINE int any(ivec mask) {
    pair x = {(vec)mask};
    return (_mm256_movemask_ps(x.half[0]) | _mm256_movemask_ps(x.half[1])) != 0;
}
#endif

/* mul_add for an accumulator. Left to itself, gcc lets the sums wander between registers and spills a full tile. */
INLINE vec add_product(vec sum, vec a, vec b) {
#if LANES == 8 || defined(__AVX512F__)
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return mul_add(a, b, sum);
#endif
}

INLINE vec load(const void *p) { vec v; memcpy(&v, p, sizeof v); return v; }
INLINE void store(void *p, vec v) { memcpy(p, &v, sizeof v); }
INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
INLINE vec maximum(vec a, vec b) { return choose(a > b, a, b); }

INLINE size_t item_bytes(int format) { return format == FLOAT32 ? 4 : format == FLOAT8 ? 1 : 2; }

/* An E4M3 code in a float16's place is 1/256 of its value, even a subnormal one. */
#define AS_HALF(code) (((code) & 0x80) << 8 | ((code) & 0x7f) << 7)

INLINE vec load_as(const void *p, int format) {
    if (format == FLOAT32) return load(p);
    if (format == FLOAT16) return load_half(p);
    if (format == BFLOAT16) return (vec)(load_shorts(p) << 16);
    uint16_t halves __attribute__((vector_size(2 * LANES)));
    __m128i codes = {0};
    memcpy(&codes, p, LANES);
    __m256i wide = _mm256_cvtepu8_epi16(codes);
    memcpy(&halves, &wide, sizeof halves);
    halves = AS_HALF(halves);
    return load_half(&halves) * 256.0f;
}

INLINE float item_at(const void *p, size_t index, int format) {
    if (format == FLOAT32) return ((const float *)p)[index];
    if (format == FLOAT8) return _cvtsh_ss(AS_HALF(((const uint8_t *)p)[index])) * 256.0f;
    uint16_t bits = ((const uint16_t *)p)[index];
    return format == FLOAT16 ? _cvtsh_ss(bits) : (union { uint32_t bits; float x; }){(uint32_t)bits << 16}.x;
}

/* The first `count` lanes from or to memory, for the end of an array. */
INLINE vec load_some(const float *p, int count, float padding) {
    if (count >= LANES) return load(p);
    vec v = splat(padding);
    for (int i = 0; i < count; i++) v[i] = p[i];
    return v;
}
INLINE void store_some(float *p, vec v, int count) {
    if (count >= LANES) store(p, v);
    else for (int i = 0; i < count; i++) p[i] = v[i];
}

INLINE uvec lane_numbers(void) {
    uvec v = {0};
    UNROLL for (int i = 0; i < LANES; i++) v[i] = i;
    return v;
}
INLINE float sum_lanes(vec v) {
    float sum = 0;
    UNROLL for (int i = 0; i < LANES; i++) sum += v[i];
    return sum;
}
INLINE float max_lane(vec v) {
    float best = v[0];
    UNROLL for (int i = 1; i < LANES; i++) best = MAX(best, v[i]);
    return best;
}

/* e^x to about an ulp: a power of two times a Taylor series on [-ln 2 / 2, ln 2 / 2]. Zero below -87. */
INLINE vec exp_vec(vec x) {
    const float round = 12582912.0f; /* Adding 1.5 * 2^23 leaves the nearest integer in the low bits. */
    x = choose(x > 88.0f, splat(88.0f), x);
    vec shifted = mul_add(x, splat(1.44269504f), splat(round)), n = shifted - round;
    vec r = mul_add(n, splat(2.12194440e-4f), mul_add(n, splat(-0.693359375f), x));
    const float series[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    vec y = splat(1.0f / 5040);
    UNROLL for (int i = 0; i < 7; i++) y = mul_add(y, r, splat(series[i]));
    return choose(x < -87.0f, splat(0), y * (vec)(((uvec)shifted + 127) << 23));
}

/* ln x for positive normal x = 2^e m, with ln m = 2 atanh((m - 1) / (m + 1)) and m within sqrt 2 of 1. */
INLINE vec log_vec(vec x) {
    ivec e = ((ivec)x - 0x3f3504f3) >> 23;
    vec m = (vec)((uvec)x - ((uvec)e << 23)), s = (m - 1.0f) / (m + 1.0f);
    const float series[] = {2.0f / 7, 2.0f / 5, 2.0f / 3, 2};
    vec y = splat(2.0f / 9);
    UNROLL for (int i = 0; i < 4; i++) y = mul_add(y, s * s, splat(series[i]));
    return mul_add(__builtin_convertvector(e, vec), splat(0.693147181f), y * s);
}

INLINE void rms_norm(float *out, const float *x, const float *weight, int width, float eps) {
    vec squares = splat(0);
    for (int i = 0; i < width; i += LANES) {
        vec v = load_some(x + i, width - i, 0);
        squares = mul_add(v, v, squares);
    }
    float scale = 1.0f / sqrtf(sum_lanes(squares) / width + eps);
    for (int i = 0; i < width; i++) out[i] = x[i] * scale * weight[i];
}
