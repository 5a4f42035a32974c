/* Weights in the safetensors format: the length of a JSON header in eight bytes, that header, and
 * then each tensor's elements, row-major and little-endian. */
#ifndef BALUN_MODEL_WEIGHTS_H
#define BALUN_MODEL_WEIGHTS_H

#include "model/folder.h"

/* As far as their sizes allow: the format has no gaps. */
enum { WEIGHT_ALIGNMENT = 64 };

typedef struct Weight {
    const char *name;
    balun_type type;
    const void *data;
} Weight;

typedef LIST(Weight) Weights;

/* Their data points into `file`. */
Weights weights_read(Arena *arena, Bytes file);

/* Reorders them. */
void weights_write(Arena *arena, const Folder *folder, const char *name, Weights weights);

/* The largest power of two, up to WEIGHT_ALIGNMENT, that divides an address or a length. */
static inline int alignment_of(uintptr_t bytes) {
    return 1 << __builtin_ctzll(bytes | WEIGHT_ALIGNMENT);
}

#endif
