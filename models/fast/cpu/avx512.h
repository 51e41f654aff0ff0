// What depends on the instruction set, for AVX-512's 32 registers. avx2.h has the same names.

#define LANES 16
#define TILE 4  // units that share each weight they load
#define WIDE(name) _mm512_##name

typedef __m512 vec;

INLINE float total(vec x) { return _mm512_reduce_add_ps(x); }
INLINE vec nearest(vec x) { return _mm512_roundscale_ps(x, _MM_FROUND_NO_EXC); }
INLINE vec doubled(vec x, vec times) { return _mm512_scalef_ps(x, times); }

// 16 × 16 values, by four perfect shuffles.
static void transpose(const vec *from, vec *to) {
    const __v16si low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23}, high = low + 8;
    vec x[LANES], y[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) x[i] = from[i];
    UNROLLED for (int round = 0; round < 4; round++) {
        UNROLLED for (int i = 0; i < LANES; i++)
            y[i] = _mm512_permutex2var_ps(x[i / 2], (__m512i)(i % 2 ? high : low), x[i / 2 + 8]);
        UNROLLED for (int i = 0; i < LANES; i++) x[i] = y[i];
    }
    UNROLLED for (int i = 0; i < LANES; i++) to[i] = x[i];
}
