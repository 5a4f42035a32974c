/* Finds the kernels for all the sizes that a model allows, by planning it for many. */
#ifndef BALUN_MODEL_COVER_H
#define BALUN_MODEL_COVER_H

#include "model/stored.h"

/* Leaves the options' session expecting them. */
void cover_sizes(const StoredModel *model, const balun_options *options);

#endif
