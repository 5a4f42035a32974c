/* Gives each temporary a place in one block, where those that are never alive together overlap. */
#ifndef BALUN_RUNTIME_WORKSPACE_H
#define BALUN_RUNTIME_WORKSPACE_H

#include "emit/emit.h"

/* Bytes that are in use from the moment `first` to `last`, both included. */
typedef struct Tenant {
    int64_t bytes;
    int first, last;
    int64_t offset;
} Tenant;

/* Sets each offset, to a multiple of TEMPORARY_ALIGNMENT. Returns the size of the block. */
int64_t place_tenants(Arena *arena, Tenant *tenants, int count);

/* Sets the offset of each buffer that a launch names from `first_temporary` on. Returns the size.
 */
int64_t lay_out_workspace(const Schedule *schedule, int first_temporary, int64_t *offsets);

#endif
