/* Turns the launches of kernels that run in bands into launches that repeat. */
#ifndef BALUN_RUNTIME_REPEAT_H
#define BALUN_RUNTIME_REPEAT_H

#include "emit/emit.h"

/* Afterwards no operand is a buffer that slides, and those that belong to a band lie in one
 * temporary for each stretch. */
void repeat_launches(Schedule *schedule);

#endif
