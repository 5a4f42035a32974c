/* balun_model_save. All that can take long or fail is done before anything is written. */
#include "api/handles.h"
#include "cpu/target.h"
#include "cpu/threads.h"
#include "cuda/gpus.h"
#include "lower/operator.h"
#include "model/cover.h"
#include "model/kernels.h"

#include <string.h>

typedef struct Saving {
    const balun_program *program;
    balun_save_options options;
    const char *path;
    Arena arena;
    const StoredModel *model;
    Shipments files;
} Saving;

typedef LIST(Processor) Processors;

static Processors cpu_processors(Saving *saving, const char *target) {
    const Target host = host_target();
    const int usual[] = {threads_available(), 4, 16, 64};
    const balun_save_options *options = &saving->options;
    Processors processors = {0};
    for (int i = 0; i < (options->threads_count ? options->threads_count : COUNT_OF(usual)); i++) {
        const int threads = options->threads_count ? options->threads[i] : usual[i];
        DEMAND(threads >= 1 && threads <= MOST_CORES,
               "a number of threads must be from 1 to %d, not %d", MOST_CORES, threads);
        PUSH(&saving->arena, processors,
             (Processor){instruction_set_named(target)->name, threads, host.l2_bytes,
                         host.l3_bytes});
    }
    return processors;
}

static Processors gpu_processors(Saving *saving, const char *target) {
    const Processor *gpus;
    const int count = gpus_of_target(target, &gpus);
    Processors processors = {0};
    for (int i = 0; i < count; i++)
        PUSH(&saving->arena, processors, gpus[i]);
    return processors;
}

static void add_kernels(Saving *saving, const char *target) {
    Arena *arena = &saving->arena;
    const bool cuda = !strncmp(target, "sm_", 3);
    const Processors processors =
        cuda ? gpu_processors(saving, target) : cpu_processors(saving, target);
    balun_options options =
        options_for_model(arena, saving->model, cuda ? BALUN_CUDA : BALUN_CPU, NULL);
    options.session = session_in(arena);
    for (int i = 0; i < processors.count; i++) {
        options.session->imitated = &processors.items[i];
        cover_sizes(saving->model, &options);
    }
    kernels_pack(arena, &saving->files, options.session, backend_for(arena, &options, false),
                 processors.items, processors.count);
}

/* This processor's, without an extension for bfloat16 that the program has no use for. */
static const char *default_target(Saving *saving) {
    const char *name = host_target().isa->name;
    if (memmem(saving->model->program_text.data, saving->model->program_text.length, "bf16", 4))
        return name;
    return formatted(&saving->arena, "%.*s", (int)strcspn(name, "+"), name);
}

static void write_files(const Folder *draft, void *context) {
    Saving *saving = context;
    stored_write(&saving->arena, draft, saving->model);
    for (int i = 0; i < saving->files.count; i++)
        folder_write(draft, saving->files.items[i].name, &saving->files.items[i].contents, 1);
}

static void check_list(const char *what, const void *items, int count) {
    DEMAND(count == 0 || (count > 0 && items), "the %s are null, or their count is negative", what);
}

static void save(void *context) {
    static const char *const own_names[] = {CHECKSUMS_FILE, MANIFEST_FILE,  PROGRAM_FILE,
                                            WEIGHTS_FILE,   KERNELS_FOLDER, NULL};
    Saving *saving = context;
    const balun_save_options *options = &saving->options;
    DEMAND(saving->path && *saving->path, "the folder's name is null or empty");
    check_list("weights", options->weights, options->weight_count);
    check_list("sizes", options->sizes, options->size_count);
    check_list("targets", options->targets, options->target_count);
    check_list("threads", options->threads, options->threads_count);
    saving->model = stored_describe(&saving->arena, saving->program, options);
    folder_to_replace(&saving->arena, saving->path, own_names);

    if (!options->target_count)
        add_kernels(saving, default_target(saving));
    for (int i = 0; i < options->target_count; i++) {
        DEMAND(options->targets[i], "target %d is null", i);
        int first = 0;
        while (strcmp(options->targets[first], options->targets[i]) != 0)
            first++;
        if (first == i)
            add_kernels(saving, options->targets[i]);
    }
    folder_publish(saving->path, own_names, write_files, saving);
}

static void save_or_explain(void *context) {
    const Saving *saving = context;
    const balun_status status = attempt(save, context);
    if (status)
        fail(status, "cannot save the model %s: %s", saving->path ? saving->path : "(null)",
             balun_error_message());
}

balun_status balun_model_save(const balun_program *program, const balun_save_options *options,
                              const char *folder) {
    Saving saving = {program, options ? *options : (balun_save_options){0}, folder};
    const balun_status status = attempt(save_or_explain, &saving);
    arena_release(&saving.arena);
    return status;
}
