/* Sizes near the caller's, from which a session learns which of a kernel's numbers follow them. */
#ifndef BALUN_API_NEIGHBOUR_H
#define BALUN_API_NEIGHBOUR_H

#include "ir/graph.h"

/* Passes such sizes to balun_expect, if the program takes any. `graph` was lowered with `options`.
 */
void expect_neighbour(const balun_program *program, const balun_options *options,
                      const Graph *graph);

#endif
