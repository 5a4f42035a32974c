/* A loaded model: its stored form, its weights on the device, and what its runs have needed. */
#ifndef BALUN_MODEL_MODEL_H
#define BALUN_MODEL_MODEL_H

#include "api/handles.h"
#include "model/kernels.h"

#include <pthread.h>

/* The model compiled for one set of sizes. */
typedef struct Variant {
    struct Variant *next;
    balun_executable *executable;
    int64_t sizes[MOST_SIZES];
    int users; /* Calls in progress. */
} Variant;

/* The memory of one run at a time. */
typedef struct Workspace {
    struct Workspace *next;
    Arena arena;
    char *memory;
    size_t bytes;
    void **pointers; /* For each of the program's inputs, then its outputs. */
    /* On CUDA, work that uses it may be waiting in this stream, and so it serves no other. */
    void *stream;
    pthread_t thread;
} Workspace;

struct balun_model {
    Arena arena;
    const StoredModel *stored;
    Backend *backend;
    void **resident; /* By slot: where its weight is on the device. */
    bool has_state;  /* Whether runs update a weight, and so must take turns. */

    Lock compile_lock;
    balun_options options; /* Their session has the folder's kernels. */
    Seeding seeding;
    Session *own_session; /* For sizes at which those cannot be loaded. */

    Lock lock;         /* Of the two lists. */
    Variant *variants; /* The latest used first. */
    Workspace *idle;

    Lock state_lock;
};

/* Finds or compiles one. It stays until variant_release. */
Variant *variant_acquire(balun_model *model, const int64_t *sizes);
void variant_release(balun_model *model, Variant *variant);

/* Takes an idle workspace, or makes an empty one. */
Workspace *workspace_acquire(balun_model *model, void *stream);
void workspace_reserve(const balun_model *model, Workspace *workspace, size_t bytes);
void workspace_release(balun_model *model, Workspace *workspace);

/* Frees every variant and workspace. */
void model_forget(balun_model *model);

#endif
