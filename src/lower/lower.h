/* Lowering: a program's operators become IR nodes, for one set of sizes. */
#ifndef BALUN_LOWER_LOWER_H
#define BALUN_LOWER_LOWER_H

#include "ir/graph.h"
#include "program/program.h"

/* Fills an empty graph. A failure names the line, the operator and the rule that it breaks. */
void lower_program(const Program *program, const balun_options *options, Graph *graph);

#endif
