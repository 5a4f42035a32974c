/* Packs temporaries into one workspace, by when they are alive. */
#ifndef BALUN_RUNTIME_WORKSPACE_H
#define BALUN_RUNTIME_WORKSPACE_H

#include "emit/emit.h"

/* Sets offsets[buffer] for each buffer from `first_temporary` on, and returns the bytes needed. */
int64_t lay_out_workspace(const Schedule *schedule, int first_temporary, int64_t *offsets);

#endif
