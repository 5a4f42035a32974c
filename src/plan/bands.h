#ifndef BALUN_PLAN_BANDS_H
#define BALUN_PLAN_BANDS_H

#include "plan/plan.h"

/* Has kernels that pass large temporaries to each other do so a band at a time. */
void run_in_bands(Plan *plan, const Caches *caches);

#endif
