/* The one list of cases that every back end's templates must pass: each family against the
 * interpreter, at sizes below, at and above the tiles that any back end uses. */
#ifndef BALUN_TESTS_TEMPLATE_CASES_H
#define BALUN_TESTS_TEMPLATE_CASES_H

#include "harness.h"

void check_operations(const Device *device);
void check_maps(const Device *device);
void check_gathers(const Device *device);
void check_reductions(const Device *device);
void check_passes(const Device *device);
void check_scans(const Device *device);
void check_products(const Device *device);
void check_convolutions(const Device *device);
void check_loops(const Device *device);

/* A check that passes, and then one that fails with `status`, which ruins a real GPU's context. */
void check_alarms(const Device *device, balun_status status);

/* Outputs of tens of megabytes: too slow for a simulator. */
void check_large_outputs(const Device *device);

/* Fails unless each name is the variant of some launch that has run since the last call. */
#define EXPECT_VARIANTS(...) expect_variants((const char *[]){__VA_ARGS__, NULL})
void expect_variants(const char *const *names);

#endif
