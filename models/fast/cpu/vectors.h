// What the kernels share. A vector holds one channel of LANES tokens, which make a "unit", and an activation is
// (unit, channel) vectors of float32. So norms and softmaxes add whole vectors, and a matmul broadcasts its weights
// from where they lie. No token's result depends on the batch, and none on the number of threads.
//
// A matmul's factors are 32-bit words: one float32, or with -DBFLOAT16 two bfloat16 that are neighbours in its sum.

#include <immintrin.h>
#include <omp.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 24")
#define LOG2E 1.44269504f
#define LN2 0.69314718f

#ifdef __AVX512F__
#include "avx512.h"
#else
#include "avx2.h"
#endif

#define LINE (64 / (int)sizeof(vec))  // vectors in a cache line

INLINE vec all(float x) { return WIDE(set1_ps)(x); }
INLINE void fetch(const void *address) { __builtin_prefetch(address, 0, 2); }  // into L2; it never faults
INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long parts(long count, long size) { return (count + size - 1) / size; }

#ifdef BFLOAT16
#define PACKED 2
INLINE vec dot(vec sum, vec a, vec b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
// Words of neighbouring lanes, from x[0] and then x[step].
INLINE vec along(const vec *x, long step) { return (vec)_mm512_cvtne2ps_pbh(x[step], x[0]); }
// Words of the same lane of x[0] and x[1].
INLINE vec across(const vec *x) {
    __v32hi order = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                     8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    return (vec)_mm512_permutexvar_epi16((__m512i)order, (__m512i)along(x, 1));
}
#else
#define PACKED 1
INLINE vec dot(vec sum, vec a, vec b) { return WIDE(fmadd_ps)(a, b, sum); }
INLINE vec along(const vec *x, long step) { return *x; }
INLINE vec across(const vec *x) { return *x; }
#endif

#define WORDS (LANES / PACKED)  // of LANES values

// Every matmul's inner loop, with `sums` in registers: sums[r][v] += Σₖ a[r · row + k · step] · x[k][v].
// Rows after `last` repeat it.
INLINE void accumulate(vec *sums, int rows, int vectors, long last, const float *a, long row, long step, const vec *x,
                       long words) {
    for (long k = 0; k < words; k++) {
        UNROLLED for (int r = 0; r < rows; r++) {
            vec factor = all(a[least(r, last) * row + k * step]);
            UNROLLED for (int v = 0; v < vectors; v++)
                sums[r * vectors + v] = dot(sums[r * vectors + v], x[k * vectors + v], factor);
        }
    }
}

// 2ˣ for x ≤ 0, by Taylor's series, as exact as the words are. NaN stays NaN, and nothing becomes denormal.
INLINE vec exp2v(vec x) {
    x = WIDE(max_ps)(all(-100), x);
    vec whole = nearest(x), f = x - whole;
    vec tail = all(9.6181291e-3f);
    if (PACKED == 1) tail += (1.5403530e-4f * f + 1.3333558e-3f) * f;
    return doubled((((tail * f + 5.5504109e-2f) * f + 0.24022651f) * f + LN2) * f + 1, whole);
}

// LANES channels of a unit as the vector factor of a sum over tokens: WORDS vectors, `step` apart.
static void over_tokens(const vec *channels, vec *to, long step) {
    vec tokens[LANES];
    transpose(channels, tokens);
    UNROLLED for (int k = 0; k < WORDS; k++) to[k * step] = across(tokens + k * PACKED);
}
