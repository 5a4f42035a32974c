/* Measures the error of a float32 function, as a generated kernel computes it, against the C
 * library in double. Errors are in units in the last place, and count from 0.5, a rounding's. */
#ifndef BALUN_TESTS_ULPS_H
#define BALUN_TESTS_ULPS_H

#include "harness.h"

typedef enum Trait {
    UP_TO_ONE = 1, /* No result may pass 1 or -1, where acos or a square root would make it NaN. */
    VANISHES = 2,  /* Below -87, where the result is near 1e-36, any within 1e-36 will do. */
    CANCELS = 4,   /* PyTorch's formula cancels, so the unit is no less than the argument's. */
    SINE = 8,      /* These three vary too fast to interpolate. */
    COSINE = 16,
    TANGENT = 32,
    PERIODIC = SINE | COSINE | TANGENT,
} Trait;

typedef struct Function {
    const char *name, *call; /* In the text form, of x and y. */
    double bound, range;     /* It does its work within `range` of zero. */
    double (*unary)(double);
    int traits;
    double (*binary)(double, double);
} Function;

typedef struct Worst {
    double ulps;
    float x, y, result;
} Worst;

/* On `count` special, typical and arbitrary arguments, or with two on every pair of those. */
Worst worst_of_samples(const Function *function, const Device *device, int count);

/* On the first of every `stride` runs of consecutive floats. It may be 0.01 short of the truth. */
Worst worst_of_sweep(const Function *function, const Device *device, int stride);

#endif
