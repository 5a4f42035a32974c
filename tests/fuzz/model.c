/* Saves a small model, replaces one of its files, loads it and prepares a call. An input's first
 * byte is the number of the file, and the rest its contents. The checksums are then made right, so
 * that damage gets past them. */
#include "api/handles.h"
#include "fuzz.h"
#include "model/checksum.h"
#include "model/stored.h"
#include "runtime/cache.h"
#include "trial.h"

#include <inttypes.h>
#include <string.h>

#if defined(__x86_64__)
#define TARGET "x86-64"
#else
#define TARGET "armv8-a"
#endif

enum { MANIFEST, PROGRAM, WEIGHTS, CHECKSUMS, INDEX, FILE_COUNT, WORD = sizeof(uint64_t) };

static const char *const names[FILE_COUNT] = {MANIFEST_FILE, PROGRAM_FILE, WEIGHTS_FILE,
                                              CHECKSUMS_FILE, KERNELS_FOLDER "/" TARGET "/index"};

static const char program_text[] = "balun 1\nsize n\ninput x: f32[n, 8]\ninput w: f16[8, 4]\n"
                                   "input calls: i64[]\nupdate calls = add(calls, 1)\n"
                                   "output _softmax(mm(x, _to_copy(w, dtype=\"f32\")), 1, false)\n";

static Arena lasting;
static char root[] = "/tmp/balun-fuzz-XXXXXX";
static Bytes originals[FILE_COUNT];

static const char *path_of(Arena *arena, const char *name) {
    return formatted(arena, "%s/%s", root, name);
}

/* No compiler runs, and no binary can be loaded. */
Provision __wrap_cache_provide(Arena *arena, Backend *backend, Binary *binaries, int count) {
    (void)arena, (void)backend;
    for (int i = 0; i < count; i++)
        binaries[i].bytes = (Bytes){"none", 4};
    return (Provision){count};
}

static void remove_model(void) {
    remove_tree(root);
}

static void save_original(void) {
    static const uint16_t zeros[8 * 4];
    const balun_weight weights[] = {{"w", zeros, sizeof zeros}, {"calls", zeros, WORD}};
    const balun_save_options options = {
        weights, 2, &(balun_range){"n", 40, 41}, 1, (const char *[]){TARGET}, 1, (int[]){2}, 1};
    balun_program *program = NULL;
    require(mkdtemp(root) && !atexit(remove_model) &&
                !balun_program_parse(program_text, &program) &&
                !balun_model_save(program, &options, root),
            "The model cannot be saved");
    balun_program_free(program);
    for (int file = 0; file < FILE_COUNT; file++) {
        Text text = {.arena = &lasting};
        require(text_add_file(&text, path_of(&lasting, names[file])), "A file cannot be read");
        originals[file] = (Bytes){text.chars, text.length};
    }
}

/* An index changes with the templates, so there the input is XORed onto the original. */
static Bytes patched_index(Arena *arena, Bytes patch) {
    const size_t length = originals[INDEX].length;
    char *index = arena_copy(arena, originals[INDEX].data, length);
    for (size_t i = 0; i < patch.length && WORD + i < length; i++)
        index[WORD + i] ^= patch.data[i];
    const uint64_t sum = checksum(index, length - WORD);
    memcpy(index + length - WORD, &sum, WORD);
    return (Bytes){index, length};
}

static void write_model(Arena *arena, int changed, Bytes contents) {
    Text sums = {.arena = arena};
    for (int file = 0; file < FILE_COUNT; file++) {
        const Bytes usual = file == CHECKSUMS ? (Bytes){sums.chars, sums.length} : originals[file];
        const Bytes bytes = file != changed ? usual
                            : file == INDEX ? patched_index(arena, contents)
                                            : contents;
        write_file(path_of(arena, names[file]), bytes);
        text_add(&sums, "%016" PRIx64 "  %s\n", checksum(bytes.data, bytes.length), names[file]);
    }
}

static void prepare(Arena *arena, balun_model *model) {
    const balun_signature *signature = balun_model_signature(model);
    balun_tensor *inputs = NEW_ARRAY(arena, balun_tensor, signature->input_count);
    for (int i = 0; i < signature->input_count; i++) {
        const balun_port *port = &signature->inputs[i];
        inputs[i] = (balun_tensor){.dtype = port->dtype, .rank = port->rank};
        for (int axis = 0; axis < port->rank; axis++)
            inputs[i].sizes[axis] =
                port->size_names[axis] ? signature->sizes->least : port->sizes[axis];
    }
    accepted(balun_model_prepare(model, inputs, signature->input_count,
                                 NEW_ARRAY(arena, balun_tensor, signature->output_count),
                                 signature->output_count));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!originals->data)
        save_original();
    if (!size)
        return 0;
    Arena arena = {0};
    write_model(&arena, (uint8_t)(*data - '0') % FILE_COUNT,
                (Bytes){(const char *)data + 1, size - 1});
    balun_model *model;
    if (accepted(balun_model_load(root, NULL, &model)))
        prepare(&arena, model);
    balun_model_free(model);
    arena_release(&arena);
    return 0;
}

/* Starts again from a sound file now and then, and so needs no seeds. */
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t most, unsigned seed) {
    const int file = rand_r(&seed) % (8 * FILE_COUNT);
    if (file < FILE_COUNT && originals[file].data && originals[file].length < most) {
        *data = (uint8_t)('0' + file);
        size = 1 + originals[file].length;
        memcpy(data + 1, originals[file].data, size - 1);
        if (file == INDEX)
            memset(data + 1, 0, (size = 1 + WORD * (1 + (size_t)rand_r(&seed) % 64)) - 1);
    }
    return LLVMFuzzerMutate(data, size, most);
}
