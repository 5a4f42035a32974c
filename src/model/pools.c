/* What a model keeps from call to call, so that a warm one compiles and allocates nothing. */
#include "base/integers.h"
#include "model/model.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_VARIANTS = 256 };

/* CU_STREAM_PER_THREAD: one handle that means another stream in each thread. */
enum { STREAM_PER_THREAD = 2 };

static void *zeroed(size_t bytes) {
    void *memory = calloc(1, bytes);
    if (!memory)
        fail(BALUN_NO_MEMORY, "out of memory");
    return memory;
}

static void free_variant(Variant *variant) {
    if (variant)
        balun_executable_free(variant->executable);
    free(variant);
}

static Variant *take_known(balun_model *model, const int64_t *sizes) {
    lock_take(&model->lock);
    Variant **link = &model->variants;
    while (*link && memcmp((*link)->sizes, sizes, sizeof(*link)->sizes) != 0)
        link = &(*link)->next;
    Variant *found = *link;
    if (found) {
        found->users++;
        *link = found->next;
        found->next = model->variants;
        model->variants = found;
    }
    lock_give(&model->lock);
    return found;
}

/* Drops the longest unused, if there are too many. */
static void add_variant(balun_model *model, Variant *variant) {
    lock_take(&model->lock);
    variant->next = model->variants;
    model->variants = variant;
    Variant **oldest = NULL, *dropped = NULL;
    int count = 0;
    for (Variant **link = &model->variants; *link; link = &(*link)->next, count++)
        oldest = (*link)->users ? oldest : link;
    if (count > MOST_VARIANTS && oldest) {
        dropped = *oldest;
        *oldest = dropped->next;
    }
    lock_give(&model->lock);
    free_variant(dropped);
}

static balun_executable *compiled_for(balun_model *model, const int64_t *sizes) {
    const StoredModel *stored = model->stored;
    balun_binding bindings[MOST_SIZES];
    balun_options options = model->options;
    bind_sizes(&options, &stored->signature, sizes, bindings);
    balun_executable *executable;
    const balun_status status = balun_compile(stored->program, &options, &executable);
    if (status == BALUN_TOOLCHAIN && !model->seeding.processor)
        fail(status,
             "the model has no kernels to use on %s%s. Export it for this target, or let "
             "it be compiled here: %s",
             model->backend->target, model->seeding.problems, balun_error_message());
    if (status != BALUN_TOOLCHAIN) {
        pass_on(status);
        return executable;
    }
    /* The system may refuse the folder's binaries, as one with an older C library does. */
    char first[MESSAGE_CAPACITY];
    snprintf(first, sizeof first, "%s", balun_error_message());
    options.session = model->own_session;
    if (pass_on_if_fatal(balun_compile(stored->program, &options, &executable)))
        fail(status, "the model's kernels for %s do not serve these sizes, or cannot be loaded: %s",
             stored->signature.kernels, first);
    return executable;
}

typedef struct Request {
    balun_model *model;
    const int64_t *sizes;
    Variant *variant;
} Request;

static void find_or_compile(void *context) {
    Request *request = context;
    if ((request->variant = take_known(request->model, request->sizes)))
        return;
    Variant *variant = request->variant = zeroed(sizeof(Variant));
    memcpy(variant->sizes, request->sizes, sizeof variant->sizes);
    variant->executable = compiled_for(request->model, request->sizes);
    variant->users = 1;
    add_variant(request->model, variant);
}

Variant *variant_acquire(balun_model *model, const int64_t *sizes) {
    Request request = {model, sizes, take_known(model, sizes)};
    if (request.variant)
        return request.variant;
    lock_take(&model->compile_lock);
    const balun_status status = attempt(find_or_compile, &request);
    lock_give(&model->compile_lock);
    if (status)
        free_variant(request.variant);
    pass_on(status);
    return request.variant;
}

void variant_release(balun_model *model, Variant *variant) {
    lock_take(&model->lock);
    variant->users--;
    lock_give(&model->lock);
}

static bool serves(const balun_model *model, const Workspace *workspace, const void *stream) {
    return model->backend->synchronous ||
           (workspace->stream == stream && ((uintptr_t)stream != STREAM_PER_THREAD ||
                                            pthread_equal(workspace->thread, pthread_self())));
}

Workspace *workspace_acquire(balun_model *model, void *stream) {
    lock_take(&model->lock);
    Workspace **link = &model->idle;
    while (*link && !serves(model, *link, stream))
        link = &(*link)->next;
    Workspace *found = *link;
    if (found)
        *link = found->next;
    lock_give(&model->lock);
    if (found)
        return found;
    const int pointers = model->stored->slot_count + model->stored->signature.output_count;
    found = zeroed(sizeof(Workspace) + (size_t)pointers * sizeof(void *));
    *found = (Workspace){.pointers = (void **)(found + 1), .stream = stream, pthread_self()};
    memcpy(found->pointers, model->resident, (size_t)model->stored->slot_count * sizeof(void *));
    return found;
}

void workspace_reserve(const balun_model *model, Workspace *workspace, size_t bytes) {
    if (bytes <= workspace->bytes)
        return;
    /* So that a size that creeps up does not allocate at each step. */
    bytes = (size_t)max_of((int64_t)bytes, (int64_t)(workspace->bytes + workspace->bytes / 4));
    workspace->bytes = 0;
    arena_release(&workspace->arena);
    workspace->memory = model->backend->allocate(model->backend, &workspace->arena, (int64_t)bytes);
    workspace->bytes = bytes;
}

void workspace_release(balun_model *model, Workspace *workspace) {
    lock_take(&model->lock);
    workspace->next = model->idle;
    model->idle = workspace;
    lock_give(&model->lock);
}

void model_forget(balun_model *model) {
    for (Variant *next; model->variants; model->variants = next) {
        next = model->variants->next;
        free_variant(model->variants);
    }
    for (Workspace *next; model->idle; model->idle = next) {
        next = model->idle->next;
        arena_release(&model->idle->arena);
        free(model->idle);
    }
}
