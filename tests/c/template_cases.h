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
void check_false_windows(const Device *device);
void check_loops(const Device *device);

/* A check that passes, and then one that fails with `status`, which ruins a real GPU's context. */
void check_alarms(const Device *device, balun_status status);

/* Outputs of tens of megabytes: too slow for a simulator. */
void check_large_maps(const Device *device);
void check_large_scans(const Device *device);
void check_large_products(const Device *device);

/* Fails unless each name is the variant of some launch that has run since the last call. */
#define EXPECT_VARIANTS(...) expect_variants((const char *[]){__VA_ARGS__, NULL})
void expect_variants(const char *const *names);

/* ---- For the cases, which are in cases_*.c. ---- */

/* As check_on_device, and notes the variants for EXPECT_VARIANTS. */
const Executable *check_case(Case *c, const Device *device);

Node *input_in_order(Case *c, DType dtype, Shape shape, Axes order);

/* Every `spacing`-th element of a larger tensor, at an address with no useful alignment. */
Node *spaced_input(Case *c, DType dtype, Shape shape, int64_t spacing);

Node *flipped(Case *c, Node *x, int axis);
void add_results(Case *c, Node *node);

#endif
