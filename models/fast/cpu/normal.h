// normal(x, &density): the normal distribution function and its density, as exact as the words are.

#include <math.h>

#ifdef __AVX512F__

#define PIECES 32
#define PER_ONE 3  // pieces, which thus cover ±5.17
#define DEGREE (PACKED == 2 ? 3 : 6)

static float taylor[DEGREE + 1][PIECES] __attribute__((aligned(64)));

// The normal distribution function's series about the middle of each piece, by Hermite's recurrence.
__attribute__((constructor)) static void tabulate(void) {
    for (int piece = 0; piece < PIECES; piece++) {
        double x = (piece - (PIECES - 1) / 2.0) / PER_ONE, previous = 0, derivative = exp(-x * x / 2) / sqrt(2 * M_PI);
        double factor = 1;
        taylor[0][piece] = erfc(-x / M_SQRT2) / 2;
        for (int n = 1; n <= DEGREE; n++) {
            double next = -x * derivative - (n - 1) * previous;
            taylor[n][piece] = derivative * (factor /= n * PER_ONE);
            previous = derivative, derivative = next;
        }
    }
}

// Two vectors hold each coefficient.
INLINE vec normal(vec x, vec *density) {
    vec place = _mm512_min_ps(_mm512_max_ps(x * PER_ONE + (PIECES - 1) / 2.0f, all(0)), all(PIECES - 1));
    vec rounded = place + 0x1p23f, offset = place - (rounded - 0x1p23f), value = all(0), slope = all(0);
    UNROLLED for (int n = DEGREE; n >= 0; n--) {
        const vec *table = (const vec *)taylor[n];
        vec coefficient = _mm512_permutex2var_ps(table[0], (__m512i)rounded, table[1]);  // its lowest bits count
        if (n < DEGREE - 1) slope = slope * offset + value;
        else slope = value;
        if (n < DEGREE) value = value * offset + coefficient;
        else value = coefficient;
    }
    *density = slope * PER_ONE;
    return value;
}

#else

// AVX2 cannot look up 32 values at once. This is formula 26.2.17 of Abramowitz and Stegun, good to 7.5e-8.
INLINE vec normal(vec x, vec *density) {
    vec t = 1 / (1 + 0.2316419f * _mm256_andnot_ps(all(-0.0f), x));
    vec series = ((((1.330274429f * t - 1.821255978f) * t + 1.781477937f) * t - 0.356563782f) * t + 0.319381530f) * t;
    *density = 0.39894228f * exp2v(-LOG2E / 2 * x * x);
    vec tail = *density * series;
    return _mm256_blendv_ps(1 - tail, tail, x);
}

#endif
