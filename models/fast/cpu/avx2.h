// What depends on the instruction set, for AVX2's 16 registers. avx512.h has the same names.

#define LANES 8
#define TILE 2  // units that share each weight they load
#define WIDE(name) _mm256_##name

typedef __m256 vec;

INLINE float total(vec x) {
    __m128 four = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1), two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

INLINE vec nearest(vec x) { return _mm256_round_ps(x, _MM_FROUND_NO_EXC); }

// `times` is whole, from −126 to 127.
INLINE vec doubled(vec x, vec times) { return x * (vec)(((__v8si)_mm256_cvtps_epi32(times) + 127) << 23); }

// 8 × 8 values: two perfect shuffles within each half of the vectors, and an exchange of halves.
static void transpose(const vec *from, vec *to) {
    vec x[LANES], y[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) x[i] = from[i];
    UNROLLED for (int round = 0; round < 2; round++) {
        UNROLLED for (int i = 0; i < LANES; i += 2) {
            int first = i / 4 * 4 + i % 4 / 2;
            y[i] = _mm256_unpacklo_ps(x[first], x[first + 2]), y[i + 1] = _mm256_unpackhi_ps(x[first], x[first + 2]);
        }
        UNROLLED for (int i = 0; i < LANES; i++) x[i] = y[i];
    }
    UNROLLED for (int i = 0; i < 4; i++)
        to[i] = _mm256_permute2f128_ps(x[i], x[i + 4], 0x20), to[i + 4] = _mm256_permute2f128_ps(x[i], x[i + 4], 0x31);
}
