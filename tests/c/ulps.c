/* A sweep cannot afford the C library at every argument. It estimates the exact values of a block
 * of neighbours from a few, and asks for all only if the block may hold a new worst error. */
#include "ulps.h"

#include "cpu/threads.h"
#include "lower/lower.h"
#include "rewrite/rewrite.h"

#include <float.h>
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

enum { BLOCK = 256, RUN = 1 << 16, RUNS = (1LL << 32) / RUN };

#if defined(__x86_64__)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif

/* One thread's. */
typedef struct Meter {
    const Function *function;
    const Device *device;
    const Executable *executable;
    Arena *arena;
    float *x, *y, *result;
    void *on_device[3];
    Worst worst;
    int stride;
    atomic_int *next_run;
    double sines[BLOCK], cosines[BLOCK]; /* Of each distance from a block's start. */
} Meter;

static uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static const Executable *compiled(Case *c, const Function *function, const Device *device) {
    Program program = {.arena = c->arena};
    program_parse(&program,
                  formatted(c->arena, "balun 1\ninput x: f32[%d]\ninput y: f32[%d]\noutput %s", RUN,
                            RUN, function->call));
    lower_program(&program, &(balun_options){0}, c->graph);
    rewrite_graph(c->graph, 0);
    const Executable *executable = compile_for_device(c, device);
    EXPECT(executable->workspace_bytes == 0);
    return executable;
}

static Meter *new_meter(Case *c, const Function *function, const Device *device,
                        const Executable *executable) {
    Meter *m = NEW(c->arena, Meter);
    *m = (Meter){function, device, executable, arena_child(c->arena), .worst = {0.5}};
    float **arrays[] = {&m->x, &m->y, &m->result};
    for (int i = 0; i < COUNT_OF(arrays); i++) {
        *arrays[i] = NEW_ARRAY(c->arena, float, RUN);
        m->on_device[i] =
            device->allocate
                ? (char *)device->allocate(c->arena, RUN * sizeof(float) + 2UL * MARGIN_BYTES) +
                      MARGIN_BYTES
                : (void *)*arrays[i];
    }
    return m;
}

static void run_kernel(const Meter *m) {
    const Device *device = m->device;
    if (device->allocate)
        device->upload(m->on_device[0], m->x, RUN * sizeof(float));
    if (device->allocate && m->function->binary)
        device->upload(m->on_device[1], m->y, RUN * sizeof(float));
    executable_run(m->arena, m->executable, 0, m->executable->step_count, m->on_device,
                   m->on_device + 2, NULL, NULL);
    if (device->allocate)
        device->download(m->result, m->on_device[2], RUN * sizeof(float));
}

/* ---- Errors ---- */

static inline double unit_of(double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    bits &= UINT64_C(0x7ff) << 52;
    memcpy(&value, &bits, sizeof value);
    return value * FLT_EPSILON;
}

static double least_unit(const Function *function, float x) {
    if (function->traits & VANISHES && x < -87)
        return 1e-36 / function->bound;
    return fmax(function->traits & CANCELS ? unit_of(x) : 0, FLT_TRUE_MIN);
}

/* Infinite for a NaN or an infinity that is wrong, and for a zero of the wrong sign. A finite
 * result is judged by its distance, even from a value that rounds to infinity. */
static double error_of(float actual, double exact, double least) {
    const float rounded = (float)exact;
    if (isnan(exact) ? isnan(actual) : bits_of(actual) == bits_of(rounded))
        return 0;
    if (!isfinite(actual) || !isfinite(exact) || actual == rounded)
        return INFINITY;
    return fabs(actual - exact) / fmax(unit_of(exact), least);
}

static void measure_exactly(Meter *m, int first, int count) {
    const Function *f = m->function;
    for (int i = first; i < first + count; i++) {
        const double exact = f->unary ? f->unary(m->x[i]) : f->binary(m->x[i], m->y[i]);
        double ulps = error_of(m->result[i], exact, least_unit(f, m->x[i]));
        const bool must_be_exact = m->x[i] == 0 && exact == (float)exact; /* As cos(0) must. */
        if ((must_be_exact && ulps) || (f->traits & UP_TO_ONE && fabsf(m->result[i]) > 1))
            ulps = INFINITY;
        if (ulps > m->worst.ulps)
            m->worst = (Worst){ulps, m->x[i], m->y[i], m->result[i]};
    }
}

/* ---- Samples ---- */

static float *some_arguments(Case *c, double range, int count) {
    static const float special[] = {0, INFINITY, NAN,          1,       0.5F,
                                    2, 3,        FLT_TRUE_MIN, FLT_MIN, FLT_MAX};
    float *values = NEW_ARRAY(c->arena, float, count);
    for (int i = 0; i < count; i++) {
        const double usual = random_real(c, -range, range);
        const double choices[] = {float_of((uint32_t)random_integer(c, 0, UINT32_MAX)), usual,
                                  usual, rint(usual),
                                  1 + ldexp(usual, -(int)random_integer(c, 4, 28))};
        values[i] = i < 2 * COUNT_OF(special)
                        ? special[i / 2] * (i % 2 ? -1.0F : 1.0F)
                        : (float)choices[random_integer(c, 0, COUNT_OF(choices) - 1)];
    }
    return values;
}

Worst worst_of_samples(const Function *function, const Device *device, int count) {
    Case *c = case_start("%s", function->name);
    Meter *m = new_meter(c, function, device, compiled(c, function, device));
    const float *values = some_arguments(c, function->range, count);
    const int64_t total = function->binary ? (int64_t)count * count : count;
    for (int64_t first = 0; first < total; first += RUN) {
        for (int i = 0; i < RUN; i++) {
            m->x[i] = values[(first + i) % count];
            m->y[i] = values[(first + i) / count % count];
        }
        run_kernel(m);
        measure_exactly(m, 0, RUN);
    }
    return m->worst;
}

/* ---- Sweeps ---- */

VECTORISED static bool all_equal(const float *actual, float value) {
    uint32_t differences = 0;
    for (int i = 0; i < BLOCK; i++)
        differences |= isnan(value) ? actual[i] == actual[i] : bits_of(actual[i]) ^ bits_of(value);
    return !differences;
}

VECTORISED static bool any_past_one(const float *actual) {
    int count = 0;
    for (int i = 0; i < BLOCK; i++)
        count += fabsf(actual[i]) > 1;
    return count;
}

/* With the same signs, too. */
VECTORISED static bool all_within(const float *actual, const double *exact, double ulps,
                                  double least) {
    int64_t failures = 0;
    for (int i = 0; i < BLOCK; i++) {
        const double own = unit_of(exact[i]), unit = own > least ? own : least;
        failures += !(fabs(actual[i] - exact[i]) <= ulps * unit) |
                    (copysign(1, actual[i]) != copysign(1, exact[i]));
    }
    return !failures;
}

VECTORISED static void fill_parabola(double *exact, double start, double slope, double bend) {
    for (int i = 0; i < BLOCK; i++)
        exact[i] = start + i * (slope + i * bend);
}

/* By the sine and cosine of a sum. False if one is so near zero that it has lost its digits. */
VECTORISED static bool fill_by_turning(double *restrict exact, const Meter *m, double x) {
    const double sine = sin(x), cosine = cos(x);
    const int traits = m->function->traits;
    int64_t doubts = 0;
    for (int i = 0; i < BLOCK; i++) {
        const double s = sine * m->cosines[i] + cosine * m->sines[i];
        const double c = cosine * m->cosines[i] - sine * m->sines[i];
        exact[i] = traits & SINE ? s : traits & COSINE ? c : s / c;
        doubts += fabs(s * c) < 1e-5;
    }
    return !doubts;
}

/* Whether the block is sure to hold no error of more than 0.01 above the worst so far. Within one,
 * a function that is not periodic has at most one turn, and is all but a parabola. */
static bool is_no_worse(const Meter *m, int first) {
    enum { MIDDLE = BLOCK / 2, LAST = BLOCK - 1, PROBE = BLOCK / 5 };
    const Function *f = m->function;
    const float *x = m->x + first, *actual = m->result + first;
    const double least = least_unit(f, *x), allowed = m->worst.ulps + 0.005;
    if (f->traits & UP_TO_ONE && any_past_one(actual))
        return false;
    double exact[BLOCK];
    if (f->traits & PERIODIC && fabsf(*x) >= 1 && isfinite(*x))
        return fill_by_turning(exact, m, *x) && all_within(actual, exact, allowed, least);

    const double start = f->unary(*x), middle = f->unary(x[MIDDLE]), end = f->unary(x[LAST]);
    const float rounded = (float)start;
    if (!error_of(rounded, middle, least) && !error_of(rounded, end, least) &&
        all_equal(actual, rounded))
        return true;
    const double early = (middle - start) / MIDDLE, whole = (end - start) / LAST;
    const double bend = (whole - early) / (LAST - MIDDLE);
    fill_parabola(exact, start, early - bend * MIDDLE, bend);
    /* A parabola strays furthest near the probe. */
    const double unit = fmax(unit_of(fmin(fabs(start), fabs(end))), least);
    return start * end >= 0 && fabs(exact[PROBE] - f->unary(x[PROBE])) < 0.002 * unit &&
           all_within(actual, exact, allowed, least);
}

static void *sweep(void *context) {
    Meter *m = context;
    for (int run; (run = atomic_fetch_add(m->next_run, m->stride)) < RUNS;) {
        float *x = m->x;
        for (uint32_t i = 0; i < RUN; i++)
            x[i] = float_of((uint32_t)run * RUN + i);
        run_kernel(m);
        for (int i = 0; m->function->traits & PERIODIC && i < BLOCK; i++) {
            m->sines[i] = sin((double)x[i] - *x);
            m->cosines[i] = cos((double)x[i] - *x);
        }
        for (int first = 0; first < RUN; first += BLOCK)
            if (!is_no_worse(m, first))
                measure_exactly(m, first, BLOCK);
    }
    return NULL;
}

Worst worst_of_sweep(const Function *function, const Device *device, int stride) {
    Case *c = case_start("%s", function->name);
    const Executable *executable = compiled(c, function, device);
    const int count = device->allocate ? 1 : processor_count();
    Meter **meters = NEW_ARRAY(c->arena, Meter *, count);
    pthread_t *threads = NEW_ARRAY(c->arena, pthread_t, count);
    atomic_int next_run = 0;
    for (int i = count - 1; i >= 0; i--) {
        meters[i] = new_meter(c, function, device, executable);
        meters[i]->stride = stride;
        meters[i]->next_run = &next_run;
        EXPECT(!i || !pthread_create(&threads[i], NULL, sweep, meters[i]));
    }
    sweep(meters[0]);
    Worst worst = meters[0]->worst;
    for (int i = 1; i < count; i++) {
        pthread_join(threads[i], NULL);
        worst = meters[i]->worst.ulps > worst.ulps ? meters[i]->worst : worst;
    }
    return worst;
}
