/* The kernels that a model ships. They are only a cache, in a form that any version may change:
 * kernels/TARGET holds an index and the binaries that it lists. */
#ifndef BALUN_MODEL_KERNELS_H
#define BALUN_MODEL_KERNELS_H

#include "model/stored.h"
#include "runtime/session.h"

enum { MOST_CORES = 1024 };

typedef struct Shipment {
    const char *name; /* Of a file, from the model's folder. */
    Bytes contents;
} Shipment;

typedef LIST(Shipment) Shipments;

/* Compiles what the session has come to expect on these processors, and adds the files for it. */
void kernels_pack(Arena *arena, Shipments *files, Session *session, Backend *backend,
                  const Processor *processors, int count);

typedef struct Seeding {
    const Processor *processor; /* The one to imitate, or null if none suits. */
    const char *problems;       /* What was passed over, and why: "; x86-64-v4 needs ...". */
} Seeding;

/* Gives the session the folder's kernels that suit the back end best. */
Seeding kernels_seed(Arena *arena, const Folder *folder, const Backend *backend, Session *session);

#endif
