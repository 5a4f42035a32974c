#include "model/stored.h"

#include "api/handles.h"
#include "lower/operator.h"
#include "model/checksum.h"
#include "model/json.h"
#include "model/signature.h"

#include <inttypes.h>
#include <string.h>

enum { MANIFEST, PROGRAM, WEIGHTS, FILE_COUNT };

static const struct {
    const char *name;
    size_t most_bytes;
} files[FILE_COUNT] = {
    [MANIFEST] = {MANIFEST_FILE, 1 << 20},
    [PROGRAM] = {PROGRAM_FILE, 64 << 20},
    [WEIGHTS] = {WEIGHTS_FILE, (size_t)1 << 40},
};

/* As `xxhsum` writes it. */
static const char *checksum_line(Arena *arena, int file, Bytes contents) {
    return formatted(arena, "%016" PRIx64 "  %s\n", checksum(contents.data, contents.length),
                     files[file].name);
}

void bind_sizes(balun_options *options, const balun_signature *signature, const int64_t *values,
                balun_binding bindings[static MOST_SIZES]) {
    for (int i = 0; i < signature->size_count; i++)
        bindings[i] = (balun_binding){signature->sizes[i].name, values[i]};
    options->sizes = bindings;
    options->size_count = signature->size_count;
}

balun_options options_for_model(Arena *arena, const StoredModel *model, balun_device device,
                                void *const *addresses) {
    const int count = model->slot_count + model->signature.output_count;
    balun_layout *layouts = NEW_ARRAY(arena, balun_layout, count);
    const void **frozen = NEW_ARRAY(arena, const void *, model->slot_count);
    for (int i = 0; device == BALUN_CUDA && i < count; i++)
        layouts[i].alignment = CUDA_ALIGNMENT;
    for (int i = 0; i < model->slot_count; i++)
        if (model->slots[i].weight && !model->slots[i].updated)
            frozen[i] = addresses ? addresses[i] : (const void *)model;
    return (balun_options){.device = device,
                           .inputs = layouts,
                           .outputs = layouts + model->slot_count,
                           .tf32_matmul = model->tf32_matmul,
                           .tf32_convolution = model->tf32_convolution,
                           .sizes_vary = model->signature.size_count > 0,
                           .frozen = frozen};
}

/* ---- Reading ---- */

typedef struct Reading {
    Arena *arena;
    StoredModel *model;
    Bytes contents[FILE_COUNT];
    Json manifest;
    Names output_names;
    Weights weights;
} Reading;

static void read_format(void *context) {
    Reading *reading = context;
    const Bytes text = reading->contents[MANIFEST];
    reading->manifest = json_parse(reading->arena, text.data, text.length);
    json_member(&reading->manifest, "format", JSON_INTEGER);
}

static balun_range read_range(const Json *entry) {
    const Json *ends = json_of_kind(entry, JSON_ARRAY, entry->key)->parts.items;
    DEMAND(entry->parts.count == 2, "the range of '%.128s' must have two ends", entry->key);
    balun_range range = {entry->key, json_of_kind(&ends[0], JSON_INTEGER, "a size")->integer,
                         INT64_MAX};
    if (ends[1].kind != JSON_NULL)
        range.most = json_of_kind(&ends[1], JSON_INTEGER, "a size")->integer;
    DEMAND(0 <= range.least && range.least <= range.most && range.least <= MAX_ELEMENTS,
           "the size '%.128s' cannot go from %lld to %lld", range.name, (long long)range.least,
           (long long)range.most);
    return range;
}

static void read_manifest(void *context) {
    Reading *reading = context;
    Arena *arena = reading->arena;
    const Json *manifest = &reading->manifest;
    StoredModel *model = reading->model;

    const Json *sizes = json_member(manifest, "sizes", JSON_OBJECT);
    DEMAND(sizes->parts.count <= MOST_SIZES, "a model may have at most %d named sizes", MOST_SIZES);
    balun_range *ranges = NEW_ARRAY(arena, balun_range, sizes->parts.count);
    for (int i = 0; i < sizes->parts.count; i++)
        ranges[i] = read_range(&sizes->parts.items[i]);
    model->signature.sizes = ranges;
    model->signature.size_count = sizes->parts.count;

    const Json *outputs = json_member(manifest, "outputs", JSON_ARRAY);
    for (int i = 0; i < outputs->parts.count; i++) {
        const Json *name = json_of_kind(&outputs->parts.items[i], JSON_STRING, "an output");
        check_name(name->string);
        PUSH(arena, reading->output_names, name->string);
    }
    model->tf32_matmul = json_member(manifest, "tf32_matmul", JSON_BOOLEAN)->integer;
    model->tf32_convolution = json_member(manifest, "tf32_convolution", JSON_BOOLEAN)->integer;
    const Json *metadata = json_find(manifest, "metadata");
    model->signature.metadata =
        metadata ? formatted(arena, "%.*s", (int)(metadata->end - metadata->start), metadata->start)
                 : "null";
}

static void free_program(void *program) {
    balun_program_free(program);
}

static void read_program(void *context) {
    Reading *reading = context;
    const Bytes contents = reading->contents[PROGRAM];
    DEMAND(!memchr(contents.data, '\0', contents.length), "it is not text");
    Text text = {.arena = arena_scratch(reading->arena)};
    text_add_bytes(&text, contents.data, contents.length);
    balun_program *program;
    pass_on(balun_program_parse(text.chars, &program));
    arena_defer(reading->arena, free_program, program);
    reading->model->program = program;
}

static void read_weights(void *context) {
    Reading *reading = context;
    reading->weights = weights_read(reading->arena, reading->contents[WEIGHTS]);
}

static void read_file(Reading *reading, int file, void (*read)(void *)) {
    const balun_status status = attempt(read, reading);
    if (status)
        fail(status, "%s is not valid: %s", files[file].name, balun_error_message());
}

StoredModel *stored_read(Arena *arena, const Folder *folder) {
    Reading reading = {arena, NEW(arena, StoredModel)};
    /* The version comes first, as a later one may differ in anything else. */
    reading.contents[MANIFEST] =
        folder_map(arena, folder, MANIFEST_FILE, files[MANIFEST].most_bytes);
    read_file(&reading, MANIFEST, read_format);
    const long long format = json_find(&reading.manifest, "format")->integer;
    if (format > MODEL_FORMAT)
        fail(BALUN_UNSUPPORTED,
             "it is in format %lld, which is newer than the format %d that this Balun reads. "
             "Upgrade Balun, or export the model again",
             format, MODEL_FORMAT);
    DEMAND(format == MODEL_FORMAT, MANIFEST_FILE " is damaged: there is no format %lld", format);

    const Bytes checksums = folder_map(arena, folder, CHECKSUMS_FILE, 1 << 20);
    for (int file = 0; file < FILE_COUNT; file++) {
        if (file != MANIFEST)
            reading.contents[file] =
                folder_map(arena, folder, files[file].name, files[file].most_bytes);
        const char *line = checksum_line(arena, file, reading.contents[file]);
        DEMAND(memmem(checksums.data, checksums.length, line, strlen(line)),
               "%s (%zu bytes) does not match " CHECKSUMS_FILE ", so one of them is truncated, "
               "damaged or edited. Copy or export the model again",
               files[file].name, reading.contents[file].length);
    }
    read_file(&reading, MANIFEST, read_manifest);
    read_file(&reading, PROGRAM, read_program);
    read_file(&reading, WEIGHTS, read_weights);
    signature_fill(arena, reading.model, reading.weights, reading.output_names);
    return reading.model;
}

/* ---- Writing ---- */

static Bytes manifest_for(Arena *arena, const Program *program, const balun_save_options *options) {
    Text json = {.arena = arena};
    text_add(&json, "{\n  \"format\": %d,\n  \"sizes\": {", MODEL_FORMAT);
    for (int i = 0; i < options->size_count; i++) {
        const balun_range *range = &options->sizes[i];
        check_name(range->name);
        text_add(&json, "%s\"%s\": [%lld, %s]", i ? ", " : "", range->name, (long long)range->least,
                 range->most == INT64_MAX ? "null"
                                          : formatted(arena, "%lld", (long long)range->most));
    }
    text_add(&json, "},\n  \"outputs\": [");
    for (int i = 0; i < program->outputs.count; i++) {
        const char *name =
            options->output_names ? options->output_names[i] : formatted(arena, "output%d", i);
        check_name(name);
        text_add(&json, "%s\"%s\"", i ? ", " : "", name);
    }
    const char *metadata = options->metadata ? options->metadata : "null";
    json_parse(arena, metadata, strlen(metadata));
    text_add(&json, "],\n  \"tf32_matmul\": %s,\n  \"tf32_convolution\": %s,\n",
             options->tf32_matmul ? "true" : "false", options->tf32_convolution ? "true" : "false");
    text_add(&json, "  \"metadata\": %s\n}\n", metadata);
    return (Bytes){json.chars, json.length};
}

static Weight typed_weight(Arena *arena, const Program *program, const balun_weight *given) {
    check_name(given->name);
    const int term = program_find(program, given->name);
    DEMAND(term >= 0 && program->terms.items[term].kind == TERM_INPUT,
           "the weight '%s' is no input of the program", given->name);
    const balun_port port = port_of_input(arena, program, &program->terms.items[term]);
    Weight weight = {given->name, {port.dtype, port.rank}, given->data};
    bool fits = true;
    weight.type.bytes = dtype_size(dtype_named(port.dtype));
    for (int axis = 0; fits && axis < port.rank; axis++) {
        weight.type.sizes[axis] = port.sizes[axis];
        fits = port.sizes[axis] >= 0 &&
               !__builtin_mul_overflow(weight.type.bytes, port.sizes[axis], &weight.type.bytes);
    }
    DEMAND(fits && (size_t)weight.type.bytes == (given->data ? given->bytes : 0),
           "the weight '%s' is null, or its %zu bytes are not one %s", given->name, given->bytes,
           port.text);
    return weight;
}

/* Through the texts that will be stored, so that nothing is written which could not be read. */
StoredModel *stored_describe(Arena *arena, const balun_program *handle,
                             const balun_save_options *options) {
    const Program *program = program_of(handle);
    Reading reading = {arena, NEW(arena, StoredModel)};
    Text text = {.arena = arena};
    program_print(program, &text);
    reading.contents[MANIFEST] = manifest_for(arena, program, options);
    reading.contents[PROGRAM] = (Bytes){text.chars, text.length};
    for (int file = MANIFEST; file <= PROGRAM; file++)
        DEMAND(reading.contents[file].length <= files[file].most_bytes, "its %s would be too large",
               files[file].name);
    for (int i = 0; i < options->weight_count; i++)
        PUSH(arena, reading.weights, typed_weight(arena, program, &options->weights[i]));
    read_format(&reading);
    read_manifest(&reading);
    read_program(&reading);
    signature_fill(arena, reading.model, reading.weights, reading.output_names);
    reading.model->manifest = reading.contents[MANIFEST];
    reading.model->program_text = reading.contents[PROGRAM];
    return reading.model;
}

void stored_write(Arena *arena, const Folder *folder, const StoredModel *model) {
    folder_write(folder, MANIFEST_FILE, &model->manifest, 1);
    folder_write(folder, PROGRAM_FILE, &model->program_text, 1);
    Weights weights = {0};
    for (int i = 0; i < model->slot_count; i++)
        if (model->slots[i].weight)
            PUSH(arena, weights, *model->slots[i].weight);
    weights_write(arena, folder, WEIGHTS_FILE, weights);

    Text checksums = {.arena = arena};
    for (int file = 0; file < FILE_COUNT; file++) {
        const Bytes contents =
            folder_map(arena_scratch(arena), folder, files[file].name, files[file].most_bytes);
        text_add(&checksums, "%s", checksum_line(arena, file, contents));
    }
    folder_write(folder, CHECKSUMS_FILE, &(Bytes){checksums.chars, checksums.length}, 1);
}
