/* A stretch of kernels that one cut goes through, and its copy that does one band of the work. */
#ifndef BALUN_PLAN_STRETCH_H
#define BALUN_PLAN_STRETCH_H

#include "plan/cut.h"
#include "plan/reads.h"

/* One serves any number of trials. Start it with stretch_create. */
typedef struct Stretch Stretch;

Stretch *stretch_create(Plan *plan);

/* Empties the stretch. The root of the first kernel to be added gets `cut`. */
void stretch_restart(Stretch *stretch, Cut cut);

typedef enum Verdict {
    VERDICT_JOINED,
    VERDICT_INDEPENDENT, /* It can run ahead of the stretch, whole. */
    VERDICT_REFUSED,     /* The stretch is of no use until it is restarted. */
} Verdict;

Verdict stretch_add(Stretch *stretch, Kernel *kernel);

/* After a refusal: how many times larger units would do, or UNCUTTABLE. */
int64_t stretch_shortfall(const Stretch *stretch);

/* A temporary is private if no kernel outside the stretch touches it. Sizes are of all units. */
typedef struct StretchFacts {
    int64_t units; /* 0 if bands would not make each element that others need exactly once. */
    int64_t private_bytes, largest_private;
    int64_t reread_bytes; /* Of what every band reads whole, such as weights. */
    double halo;          /* The most that a kernel makes for each band beyond its units. */
} StretchFacts;

StretchFacts stretch_facts(const Stretch *stretch);

/* Changes the kernels to do the first band of `bands->level[depth]`. */
void stretch_cut(Stretch *stretch, const Bands *bands, int depth);

#endif
