// Rotary attention of some blocks through a KV cache, and its gradients. The masked pass is the case in which all
// blocks come at once. A thread takes one head of one sample, and skips every block that is not seen.

#include "vectors.h"

enum { UNSEEN, SEEN, HISTORY };

// A unit's entry in the cache. Keys and values are each packed for a sum over channels and for one over tokens.
// Sampling needs, and stores, only the first two.
enum { KEYS_OVER_CHANNELS, VALUES_OVER_TOKENS, VALUES_OVER_CHANNELS, KEYS_OVER_TOKENS };

// attention.py has the same fields.
typedef struct {
    long threads, room;  // vectors of scratch that a thread has
    vec *scratch;
    long batch, blocks, units, heads, channels;  // units of a block, and channels of a head
    long slots, forms;  // of the cache, which is (batch, head, slot, unit, form, word)
    const int32_t *layout;  // for each block: its patch, its slot, and how it sees each slot
    const vec *rotary;  // (patch, unit, cosine or sine, channel)
    const float *bias;  // what each head adds to its scores on history, or null
    const vec *qkv;
    vec *cache, *y;
    const vec *dy;
    vec *dqkv;
    vec *dcache;  // (batch, head, slot, unit, key or value, channel / LANES, token), with channels in the lanes
    float *dbias;  // (batch, head)
} Attention;

// Where one unit of one head lies.
typedef struct {
    const int32_t *sees;
    const vec *rotary;
    long q, k, v, y, entry;
    long coming;  // the job of the unit that comes next, whose memory is fetched meanwhile
} Place;

INLINE Place place(const Attention *op, long job, long unit) {
    const int32_t *layout = op->layout + unit / op->units * (2 + op->slots);
    long width = op->heads * op->channels, head = job % op->heads * op->channels, within = unit % op->units;
    long start = (job / op->heads * op->blocks * op->units + unit) * width, q = 3 * start + head;
    const vec *rotary = op->rotary + (layout[0] * op->units + within) * 2 * op->channels;
    long entry = layout[1] * op->units + within, coming = job + (unit == op->blocks * op->units - 1);
    return (Place){layout + 2, rotary, q, q + width, q + 2 * width, start + head, entry, coming};
}

INLINE vec *cached(const Attention *op, long job, long entry, long form) {
    return op->cache + ((job * op->slots * op->units + entry) * op->forms + form) * (op->channels / PACKED);
}

INLINE vec *cached_gradient(const Attention *op, long job, long entry) {
    return op->dcache + (job * op->slots * op->units + entry) * 2 * op->channels;
}

// Turn adjacent pairs of channels, forwards or with a `sign` of −1 back, and scale them.
INLINE void rotate(const vec *x, const vec *rotary, long channels, float sign, float scale, vec *to) {
    for (long c = 0; c < channels; c += 2) {
        vec even = x[c], odd = x[c + 1], cosine = rotary[c], sine = sign * rotary[channels + c + 1];
        to[c] = scale * (even * cosine - odd * sine), to[c + 1] = scale * (odd * cosine + even * sine);
    }
}

INLINE void pack_across(const vec *x, long count, vec *to) {
    for (long k = 0; k < count / PACKED; k++) to[k] = across(x + k * PACKED);
}

INLINE void pack_along(const vec *x, long count, vec *to) {
    for (long k = 0; k < count / PACKED; k++) to[k] = along(x + k * PACKED, 1);
}

INLINE float score_scale(const Attention *op) { return 1 / __builtin_sqrtf(op->channels); }

// The entries of the cache that a unit sees. Returns how many.
static long seen(const Attention *op, Place at, long *entries) {
    long count = 0;
    for (long slot = 0; slot < op->slots; slot++)
        for (long unit = 0; at.sees[slot] && unit < op->units; unit++) entries[count++] = slot * op->units + unit;
    return count;
}

// A unit's softmax, (key), before its division by the sum that is returned. `queries` come out turned and scaled.
static vec softmax(const Attention *op, long job, Place at, const long *entries, long count, vec *queries, vec *p) {
    long channels = op->channels;
    vec packed[channels / PACKED], most = all(-__builtin_inff()), sums[4] = {0};
    rotate(op->qkv + at.q, at.rotary, channels, 1, LOG2E * score_scale(op), queries);
    pack_across(queries, channels, packed);
    for (long j = 0; j < count; j++) {
        int biased = op->bias && at.sees[entries[j] / op->units] == HISTORY;
        vec scores[LANES], bias = all(biased ? LOG2E * op->bias[job % op->heads] : 0);
        UNROLLED for (int r = 0; r < LANES; r++) scores[r] = bias;
        const float *keys = (const float *)cached(op, job, entries[j], KEYS_OVER_CHANNELS);
        const vec *coming = cached(op, at.coming, entries[j], KEYS_OVER_CHANNELS);
        for (long k = 0; k < channels / PACKED; k++) {
            fetch(coming + 2 * k);
            if (LINE == 1) fetch(coming + 2 * k + 1);
            accumulate(scores, LANES, 1, LANES, keys + k * LANES, 1, 0, packed + k, 1);
        }
        UNROLLED for (int r = 0; r < LANES; r++) most = WIDE(max_ps)(most, p[j * LANES + r] = scores[r]);
    }
    for (long i = 0; i < count * LANES; i += 4)
        UNROLLED for (int r = 0; r < 4; r++) sums[r] += p[i + r] = exp2v(p[i + r] - most);
    return sums[0] + sums[1] + sums[2] + sums[3];
}

// to[channel] = scale · Σ cache[channel][key] · weights[key], where `weights` are packed.
// It fetches the queries, keys and values at `coming`.
static void mix(const Attention *op, long job, const long *entries, long count, long form, const vec *weights,
                vec scale, const vec *coming, vec *to) {
    long width = op->heads * op->channels;
    for (long c = 0; c < op->channels; c += LANES) {
        vec sums[LANES] = {0};
        for (long j = 0; j < count; j++) {
            const float *rows = (const float *)cached(op, job, entries[j], form) + c * WORDS;
            for (long k = 0; k < WORDS; k++) {
                const vec *query = coming + c + k * PACKED;
                if (j == 0) UNROLLED for (int i = 0; i < 3 * PACKED; i++) fetch(query + i % 3 * width + i / 3);
                accumulate(sums, LANES, 1, LANES, rows + k, WORDS, 0, weights + j * WORDS + k, 1);
            }
        }
        UNROLLED for (int r = 0; r < LANES; r++) to[c + r] = scale * sums[r];
    }
}

void attention_forward(const Attention *op) {
    long channels = op->channels, units = op->blocks * op->units;
#pragma omp parallel for num_threads(op->threads) schedule(static)
    for (long job = 0; job < op->batch * op->heads; job++) {
        vec turned[channels], *p = op->scratch + omp_get_thread_num() * op->room;
        long entries[op->slots * op->units];
        for (long unit = 0; unit < units; unit++) {
            Place at = place(op, job, unit);
            rotate(op->qkv + at.k, at.rotary, channels, 1, 1, turned);
            pack_across(turned, channels, cached(op, job, at.entry, KEYS_OVER_CHANNELS));
            pack_along(op->qkv + at.v, channels, cached(op, job, at.entry, VALUES_OVER_TOKENS));
            if (op->forms > VALUES_OVER_CHANNELS) {
                pack_across(op->qkv + at.v, channels, cached(op, job, at.entry, VALUES_OVER_CHANNELS));
                pack_along(turned, channels, cached(op, job, at.entry, KEYS_OVER_TOKENS));
            }
        }
        for (long unit = 0; unit < units; unit++) {
            Place at = place(op, job, unit);
            long count = seen(op, at, entries);
            vec sum = softmax(op, job, at, entries, count, turned, p);
            pack_across(p, count * LANES, p);
            const vec *coming = op->qkv + place(op, job + 1, unit).q;
            mix(op, job, entries, count, VALUES_OVER_TOKENS, p, 1 / sum, coming, op->y + at.y);
        }
    }
}

// to[channel / LANES][key] += Σ weights[key][query] · factors[channel / LANES][query], with channels in the lanes.
// It fetches as much at `coming`.
static void spread(const vec *weights, const vec *factors, long channels, vec *to, const vec *coming) {
    vec rows[WORDS];
    pack_along(weights, LANES, rows);
    for (long c = 0; c < channels; c += LANES) {
        vec sums[LANES];
        UNROLLED for (int r = 0; r < LANES; r++) sums[r] = to[c + r];
        for (long k = 0; k < WORDS; k++) {
            UNROLLED for (int i = 0; i < PACKED; i++) fetch(coming + c + k * PACKED + i);
            accumulate(sums, LANES, 1, LANES, (const float *)rows + k, WORDS, 0, factors + c / PACKED + k, 1);
        }
        UNROLLED for (int r = 0; r < LANES; r++) to[c + r] = sums[r];
    }
}

// The gradient of a unit's queries, and what it adds to those of the cache. Returns what it adds to the bias's.
static vec queries_backward(const Attention *op, long job, Place at, const vec *coming_qkv, vec *p) {
    long channels = op->channels, words = channels / PACKED, entries[op->slots * op->units];
    long count = seen(op, at, entries);
    const vec *dy = op->dy + at.y;
    vec queries[channels], dy_packed[words], dy_tokens[words], query_tokens[words], mean = all(0), dbias = all(0);
    vec inverse = 1 / softmax(op, job, at, entries, count, queries, p);
    pack_across(dy, channels, dy_packed);
    for (long c = 0; c < channels; c++) mean += dy[c] * op->y[at.y + c];
    for (long c = 0; c < channels; c += LANES)
        over_tokens(dy + c, dy_tokens + c / PACKED, 1), over_tokens(queries + c, query_tokens + c / PACKED, 1);
    for (long j = 0; j < count; j++) {
        vec sums[LANES], shares[LANES], dscores[LANES], sum = all(0), *gradient = cached_gradient(op, job, entries[j]);
        UNROLLED for (int r = 0; r < LANES; r++) sums[r] = -mean;
        const float *values = (const float *)cached(op, job, entries[j], VALUES_OVER_CHANNELS);
        const vec *coming = cached(op, at.coming, entries[j], VALUES_OVER_CHANNELS);
        const vec *coming_gradient = cached_gradient(op, at.coming, entries[j]);
        for (long k = 0; k < words; k++) {
            fetch(coming + 2 * k);
            if (LINE == 1) fetch(coming + 2 * k + 1);
            accumulate(sums, LANES, 1, LANES, values + k * LANES, 1, 0, dy_packed + k, 1);
        }
        UNROLLED for (int r = 0; r < LANES; r++)
            shares[r] = p[j * LANES + r] * inverse, sum += dscores[r] = shares[r] * sums[r];
        if (at.sees[entries[j] / op->units] == HISTORY) dbias += sum;
        spread(dscores, query_tokens, channels, gradient, coming_gradient);
        spread(shares, dy_tokens, channels, gradient + channels, coming_gradient + channels);
        pack_across(dscores, LANES, p + j * WORDS);
    }
    mix(op, job, entries, count, KEYS_OVER_TOKENS, p, all(1), coming_qkv, queries);
    rotate(queries, at.rotary, channels, -1, score_scale(op), op->dqkv + at.q);
    return dbias;
}

// `dcache` comes with what later blocks added to it, so the entries of these blocks are complete at the end.
void attention_backward(const Attention *op) {
    long channels = op->channels, units = op->blocks * op->units;
#pragma omp parallel for num_threads(op->threads) schedule(static)
    for (long job = 0; job < op->batch * op->heads; job++) {
        vec dbias = all(0), *p = op->scratch + omp_get_thread_num() * op->room;
        for (long unit = 0; unit < units; unit++)
            dbias += queries_backward(op, job, place(op, job, unit), op->qkv + place(op, job + 1, unit).q, p);
        op->dbias[job] = total(dbias);
        for (long unit = 0; unit < units; unit++) {
            Place at = place(op, job, unit);
            const vec *gradient = cached_gradient(op, job, at.entry);
            for (long c = 0; c < channels; c += LANES)
                transpose(gradient + c, op->dqkv + at.k + c), transpose(gradient + channels + c, op->dqkv + at.v + c);
            rotate(op->dqkv + at.k, at.rotary, channels, -1, LN2, op->dqkv + at.k);  // the queries had log₂e in them
        }
    }
}
