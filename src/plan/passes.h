/* Merges kernels that go over the same rows into one kernel of several passes. */
#ifndef BALUN_PLAN_PASSES_H
#define BALUN_PLAN_PASSES_H

#include "plan/plan.h"

void merge_passes(Plan *plan, Judge judge);

#endif
