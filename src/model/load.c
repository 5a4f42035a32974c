/* balun_model_load: checks a folder, and puts its weights and kernels where they can run. */
#include "base/integers.h"
#include "lower/operator.h"
#include "model/model.h"

#include <stdlib.h>

typedef struct Loading {
    const char *path;
    balun_load_options options;
    balun_model **result;
} Loading;

static int64_t room_for(const Weight *weight) {
    return round_up(max_of(weight->type.bytes, 1), TEMPORARY_ALIGNMENT);
}

/* The CPU reads them where they are mapped, but for those that runs update. */
static void place_weights(balun_model *model, bool on_host) {
    const StoredModel *stored = model->stored;
    Backend *backend = model->backend;
    int64_t bytes = 0;
    for (const Slot *slot = stored->slots; slot < stored->slots + stored->slot_count; slot++)
        bytes += slot->weight && (!on_host || slot->updated) ? room_for(slot->weight) : 0;
    char *memory = bytes ? backend->allocate(backend, &model->arena, bytes) : NULL;

    model->resident = NEW_ARRAY(&model->arena, void *, stored->slot_count);
    for (int i = 0; i < stored->slot_count; i++) {
        const Weight *weight = stored->slots[i].weight;
        if (!weight)
            continue;
        model->has_state |= stored->slots[i].updated;
        model->resident[i] = (void *)weight->data;
        if (on_host && !stored->slots[i].updated)
            continue;
        backend->copy(backend, memory, weight->data, (size_t)weight->type.bytes, NULL);
        model->resident[i] = memory;
        memory += room_for(weight);
    }
}

/* Returns the signature's account of them. */
static const char *choose_kernels(balun_model *model, const Folder *folder, bool recompile) {
    Arena *arena = &model->arena;
    model->own_session = session_in(arena);
    model->options.session = session_in(arena);
    model->seeding = recompile
                         ? (Seeding){NULL, ", as it was told to recompile"}
                         : kernels_seed(arena, folder, model->backend, model->options.session);
    const Processor *processor = model->seeding.processor;
    if (!processor)
        return "none";
    model->options.session->imitated = processor;
    const char *unit = model->options.device == BALUN_CPU ? "thread" : "multiprocessor";
    return formatted(arena, "%s, %d %s%s", processor->target, processor->cores, unit,
                     processor->cores == 1 ? "" : "s");
}

static void load(void *context) {
    const Loading *loading = context;
    const balun_device device = loading->options.device;
    DEMAND(device == BALUN_CPU || device == BALUN_CUDA, "the device must be the CPU or CUDA");
    balun_model *model = *loading->result = calloc(1, sizeof *model);
    if (!model)
        fail(BALUN_NO_MEMORY, "out of memory");

    Arena *arena = &model->arena;
    const Folder *folder = folder_open(arena, loading->path);
    StoredModel *stored = stored_read(arena, folder);
    model->stored = stored;
    model->backend =
        backend_for(arena, &(balun_options){device, loading->options.device_index}, true);
    place_weights(model, device == BALUN_CPU);
    model->options = options_for_model(arena, stored, device, model->resident);
    model->options.device_index = loading->options.device_index;
    stored->signature.kernels = choose_kernels(model, folder, loading->options.recompile);
    if (!stored->signature.size_count)
        variant_release(model, variant_acquire(model, (int64_t[MOST_SIZES]){0}));
}

static void load_or_explain(void *context) {
    const Loading *loading = context;
    DEMAND(loading->result, "the place for the model is null");
    *loading->result = NULL;
    DEMAND(loading->path, "the name of the model's folder is null");
    const balun_status status = attempt(load, context);
    if (!status)
        return;
    balun_model_free(*loading->result);
    *loading->result = NULL;
    fail(status, "cannot load the model %s: %s", loading->path, balun_error_message());
}

balun_status balun_model_load(const char *folder, const balun_load_options *options,
                              balun_model **model) {
    return attempt(load_or_explain,
                   &(Loading){folder, options ? *options : (balun_load_options){0}, model});
}

void balun_model_free(balun_model *model) {
    if (!model)
        return;
    model_forget(model);
    arena_release(&model->arena);
    free(model);
}

const balun_signature *balun_model_signature(const balun_model *model) {
    return model ? &model->stored->signature : NULL;
}
