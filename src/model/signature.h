/* What a model takes and gives, worked out from its program, its weights and its sizes. */
#ifndef BALUN_MODEL_SIGNATURE_H
#define BALUN_MODEL_SIGNATURE_H

#include "model/stored.h"
#include "program/program.h"

/* A model's input has a list of integers and named sizes for its shape. */
balun_port port_of_input(Arena *arena, const Program *program, const Term *input);

/* Completes a model that has its program and its sizes. Fails if they disagree. */
void signature_fill(Arena *arena, StoredModel *model, Weights weights, Names output_names);

/* "f32[batch, 3]", where `names` may be null. A size of -1 without a name is "?". */
const char *type_text(Arena *arena, const char *dtype, int rank, const int64_t *sizes,
                      const char *const *names);

#endif
