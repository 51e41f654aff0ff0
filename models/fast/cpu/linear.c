// y = residual + gate · (weight · before(x) + bias), and its gradients. `before` is nothing, adaLN's modulated RMS
// norm, or the MLP's gated GELU. Without a weight, y = before(x).

#include "vectors.h"

#include "normal.h"

#define ROWS 6  // outputs at a time: TILE × ROWS sums fill the registers
#define SPAN 512  // words of a weight's gradient summed at a time, which stay in the L2 cache
#define EPS 1e-6f

enum { PLAIN, NORM, GELU };

// linear.py has the same fields. A pointer that does not apply is null.
typedef struct {
    long threads, room;  // vectors of scratch that a thread has
    vec *scratch;
    long units, inputs, outputs, before;
    const vec *x;
    const float *weight, *bias;  // words, (output, input); for the backward pass (input, output)
    const float *scale, *shift, *gate;  // a row for each `group` of units, `stride` apart
    long group, stride;
    const vec *residual;  // it repeats after `period` units
    long period;
    vec *branch, *y;  // `branch` is the matmul's result, and may be y itself
    const vec *dy;
    vec *dx;
    float *dscale, *dshift, *dgate;  // a row for each unit
    vec *dweight;  // its rows are padded to whole tiles of vectors
    float *dbias;
    vec *left, *right;  // room for the two factors of dweight
} Linear;

INLINE long channels(const Linear *op) { return op->inputs * (op->before == GELU ? 2 : 1); }  // of x
INLINE long row_of(const Linear *op, long unit) { return unit / op->group * op->stride; }

INLINE vec inverse_rms(const vec *x, long width) {
    vec sums[4] = {0};
    for (long k = 0; k < width; k += 4) UNROLLED for (int i = 0; i < 4; i++) sums[i] += x[k + i] * x[k + i];
    return 1 / WIDE(sqrt_ps)((sums[0] + sums[1] + sums[2] + sums[3]) / (float)width + EPS);
}

// h = before(x), for one unit.
static void before(const Linear *op, long unit, vec *h) {
    long width = op->inputs;
    const vec *x = op->x + unit * channels(op);
    if (op->before == NORM) {
        const float *scale = op->scale + row_of(op, unit), *shift = op->shift + row_of(op, unit);
        vec inverse = inverse_rms(x, width);
        for (long k = 0; k < width; k++) {
            vec normed = x[k] * inverse;
            h[k] = normed * scale[k] + normed + shift[k];
        }
    } else if (op->before == GELU) {
        vec density;
        for (long k = 0; k < width; k++) h[k] = x[k] * x[width + k] * normal(x[k], &density);
    } else {
        for (long k = 0; k < width; k++) h[k] = x[k];
    }
}

// From h's gradient to those of x, the scale and the shift. It makes h again on the way.
static void before_backward(const Linear *op, long unit, const vec *dh, vec *h) {
    long width = op->inputs, start = unit * channels(op);
    const vec *x = op->x + start;
    vec *dx = op->dx + start;
    if (op->before == NORM) {
        const float *scale = op->scale + row_of(op, unit), *shift = op->shift + row_of(op, unit);
        float *dscale = op->dscale + start, *dshift = op->dshift + start;
        vec inverse = inverse_rms(x, width), radial = all(0);
        for (long k = 0; k < width; k++) {
            vec normed = x[k] * inverse, product = dh[k] * normed;
            h[k] = normed * scale[k] + normed + shift[k];
            dscale[k] = total(product), dshift[k] = total(dh[k]);
            radial += product * scale[k] + product;
        }
        radial *= inverse / (float)width;
        for (long k = 0; k < width; k++) dx[k] = (dh[k] * scale[k] + dh[k] - x[k] * radial) * inverse;
    } else if (op->before == GELU) {
        for (long k = 0; k < width; k++) {
            vec density, gate = x[k], value = x[width + k], share = normal(gate, &density);
            h[k] = gate * value * share;
            dx[k] = dh[k] * value * (share + gate * density), dx[width + k] = dh[k] * gate * share;
        }
    } else {
        for (long k = 0; k < width; k++) h[k] = x[k], dx[k] = dh[k];
    }
}

INLINE void clear(vec *x, long start, long stop) {
    for (long k = start; k < stop; k++) x[k] = all(0);
}

// One unit's channels into its column of a tile, (word, unit).
INLINE void pack(vec *h, long width, vec *column) {
    h[width] = all(0);
    for (long k = 0; k < parts(width, PACKED); k++) column[k * TILE] = across(h + k * PACKED);
}

// Memory that will be used next.
typedef struct {
    const vec *start;
    long vectors;
} Ahead;

INLINE Ahead tile_at(const vec *x, long unit, long width) { return (Ahead){x + unit * width, TILE * width}; }

// Outputs `start` to `stop` of the first `live` units of a tile, into y, (unit, output). The memory bus would be idle
// meanwhile, so it fetches `one` and `other`, and the weights that come next.
static void multiply(const vec *tile, long inputs, const float *weight, const float *bias, long start, long stop,
                     long live, vec *y, long outputs, Ahead one, Ahead other) {
    long words = parts(inputs, PACKED), turns = 2 / LINE * words * parts(stop - start, ROWS) + 1, bytes = sizeof(vec);
    long step = least(64, bytes * one.vectors / turns), other_step = least(64, bytes * other.vectors / turns);
    const char *at = (const char *)one.start, *other_at = (const char *)other.start;
    for (long n = start; n < stop; n += ROWS) {
        long last = stop - 1 - n;
        vec sums[ROWS * TILE];
        UNROLLED for (int i = 0; i < ROWS * TILE; i++) sums[i] = all(bias ? bias[n + least(i / TILE, last)] : 0);
        for (long k = 0; k < words; k++) {
            UNROLLED for (int i = 0; i < 2 / LINE; i++) fetch(at += step), fetch(other_at += other_step);
            fetch(weight + (n + ROWS) * words + ROWS * k);
            accumulate(sums, ROWS, TILE, last, weight + n * words + k, words, 0, tile + k * TILE, 1);
        }
        UNROLLED for (int v = 0; v < TILE; v++)
            UNROLLED for (int r = 0; r < ROWS; r++)
                if (v < live && r <= last) y[v * outputs + n + r] = sums[r * TILE + v];
    }
}

static void add_residual(const Linear *op, long unit, long start, long stop) {
    const vec *residual = op->residual + unit % op->period * op->outputs, *branch = op->branch + unit * op->outputs;
    const float *gate = op->gate ? op->gate + row_of(op, unit) : 0;
    vec *y = op->y + unit * op->outputs;
    for (long n = start; n < stop; n++) y[n] = residual[n] + (gate ? gate[n] : 1) * branch[n];
}

void linear_forward(const Linear *op) {
    long inputs = op->inputs, outputs = op->outputs, tiles = parts(op->units, TILE);
    long shares = op->weight && tiles < op->threads ? op->threads / tiles : 1;  // threads that split a tile's outputs
#pragma omp parallel for num_threads(op->threads) schedule(static)
    for (long job = 0; job < tiles * shares; job++) {
        long first = job / shares * TILE, live = least(TILE, op->units - first);
        if (!op->weight) {
            for (long unit = first; unit < first + live; unit++) before(op, unit, op->y + unit * inputs);
            continue;
        }
        vec *h = op->scratch + omp_get_thread_num() * op->room, *tile = h + inputs + 1;
        for (long v = 0; v < TILE; v++) {
            if (v < live) before(op, first + v, h);
            pack(h, inputs, tile + v);
        }
        long start = outputs * (job % shares) / shares, stop = outputs * (job % shares + 1) / shares;
        multiply(tile, inputs, op->weight, op->bias, start, stop, live, op->branch + first * outputs, outputs,
                 tile_at(op->x, first + TILE, channels(op)), tile_at(op->branch, first + TILE, outputs));
        for (long v = 0; op->residual && v < live; v++) add_residual(op, first + v, start, stop);
    }
}

// A row of `left`, in vectors. The spare one keeps rows from sharing their cache sets.
INLINE long left_row(const Linear *op) { return parts(op->units, TILE) * TILE / PACKED + 1; }

// The gradients of one tile's own values, and its part of `left`, (output, word), and `right`, (panel, word, TILE).
static void tile_backward(const Linear *op, long first, vec *h) {
    long inputs = op->inputs, outputs = op->outputs, live = least(TILE, op->units - first);
    long panels = parts(inputs, TILE * LANES), padded = panels * TILE * LANES, words = (left_row(op) - 1) * LANES;
    vec *dh = h + padded, *dbranch = dh + TILE * inputs, *tile = dbranch + TILE * (outputs + 1);
    if (!op->weight) {
        for (long unit = first; unit < first + live; unit++) before_backward(op, unit, op->dy + unit * inputs, h);
        return;
    }
    for (long v = 0; v < TILE; v++) {
        long start = (first + v) * outputs;
        vec *own = dbranch + v * (outputs + 1);
        const vec *dy = op->dy + start;
        if (v >= live) {
            clear(own, 0, outputs);
        } else if (op->gate) {
            const float *gate = op->gate + row_of(op, first + v);
            for (long n = 0; n < outputs; n++)
                own[n] = dy[n] * gate[n], op->dgate[start + n] = total(dy[n] * op->branch[start + n]);
        } else {
            for (long n = 0; n < outputs; n++) own[n] = dy[n];
        }
        pack(own, outputs, tile + v);
    }
    Ahead x = tile_at(op->x, first, channels(op)), dx = tile_at(op->dx, first, channels(op));
    Ahead larger = channels(op) > outputs ? dx : tile_at(op->dy, first + TILE, outputs);
    multiply(tile, outputs, op->weight, 0, 0, inputs, live, dh, inputs, x, larger);
    clear(h, inputs, padded);
    for (long v = 0; v < TILE; v++) {
        if (v < live) before_backward(op, first + v, dh + v * inputs, h);
        for (long i = 0; op->dweight && i < panels * TILE; i++)
            over_tokens(h + i * LANES, op->right + (i / TILE * words + (first + v) * WORDS) * TILE + i % TILE, TILE);
    }
    vec *left = op->left + first / PACKED;
    for (long n = 0, row = left_row(op); op->dweight && n < outputs; n++)
        UNROLLED for (int v = 0; v < TILE; v += PACKED)
            left[n * row + v / PACKED] = along(dbranch + v * (outputs + 1) + n, outputs + 1);
}

// Rows `start` to `stop` of the weight's gradient, and of the bias's.
static void weight_backward(const Linear *op, long start, long stop) {
    long panels = parts(op->inputs, TILE * LANES), row = left_row(op) * LANES, words = row - LANES;
    for (long k = 0; k < words; k += SPAN)
        for (long panel = 0; panel < panels; panel++)
            for (long n = start; n < stop; n += ROWS) {
                long last = stop - 1 - n;
                vec sums[ROWS * TILE], *to = op->dweight + (n * panels + panel) * TILE;
                UNROLLED for (int i = 0; i < ROWS * TILE; i++)
                    sums[i] = k ? to[least(i / TILE, last) * panels * TILE + i % TILE] : all(0);
                accumulate(sums, ROWS, TILE, last, (const float *)op->left + n * row + k, row, 1,
                           op->right + (panel * words + k) * TILE, least(SPAN, words - k));
                UNROLLED for (int i = 0; i < ROWS * TILE; i++)
                    if (i / TILE <= last) to[i / TILE * panels * TILE + i % TILE] = sums[i];
            }
    const vec ones[PACKED] = {[0 ... PACKED - 1] = all(1)};
    for (long n = start; n < stop; n++) {
        vec sum = all(0);
        for (long k = 0; k < words / LANES; k++) sum = dot(sum, op->left[n * row / LANES + k], across(ones));
        op->dbias[n] = total(sum);
    }
}

void linear_backward(const Linear *op) {
    long share = ROWS * least(32, parts(op->outputs, ROWS * op->threads));
#pragma omp parallel num_threads(op->threads)
    {
#pragma omp for schedule(static)
        for (long first = 0; first < op->units; first += TILE)
            tile_backward(op, first, op->scratch + omp_get_thread_num() * op->room);
#pragma omp for schedule(static)
        for (long n = 0; n < (op->dweight ? op->outputs : 0); n += share)
            weight_backward(op, n, least(n + share, op->outputs));
    }
}
