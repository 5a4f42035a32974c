/* An index is 64-bit words: a fingerprint, the processors, the routines, and a checksum of all
 * that. A binary is named by its own checksum. */
#include "model/kernels.h"

#include "base/integers.h"
#include "emit/embedded.h"
#include "model/checksum.h"
#include "runtime/cache.h"

#include <inttypes.h>
#include <string.h>

enum { MOST_FILE_BYTES = 1 << 30, LEAST_NEAR_BYTES = 64 << 10, WORD = sizeof(int64_t) };

/* Of all that a source leaves unsaid about its binary: the templates, and the target. */
static int64_t fingerprint(const char *target) {
    uint64_t hash =
        hash_bytes(checksum(target, strlen(target)), BALUN_VERSION, sizeof BALUN_VERSION);
    for (const EmbeddedFile *file = embedded_files; file->name; file++)
        hash = hash_bytes(hash, &(uint64_t){checksum(file->text, strlen(file->text))}, WORD);
    return (int64_t)hash;
}

static const char *index_name(Arena *arena, const char *target) {
    return formatted(arena, KERNELS_FOLDER "/%s/index", target);
}

static const char *binary_name(Arena *arena, const char *target, uint64_t sum) {
    return formatted(arena, KERNELS_FOLDER "/%s/%016" PRIx64 ".%s", target, sum,
                     strncmp(target, "sm_", 3) ? "so" : "cubin");
}

/* ---- Writing ---- */

static void put(Text *index, int64_t word) {
    text_add_bytes(index, &word, WORD);
}

static void put_source(Text *index, const Source *source) {
    put(index, source->count);
    put(index, source->slot_count);
    for (int i = 0; i < source->count; i++) {
        put(index, source->numbers[i]);
        put(index, source->slots ? source->slots[i] : BAKED);
    }
    put(index, (int64_t)source->hash);
    text_add_bytes(index, source->pattern, strlen(source->pattern) + 1);
}

/* Returns its checksum. */
static uint64_t add_binary(Arena *arena, Shipments *files, const char *target,
                           const Binary *binary) {
    const uint64_t sum = checksum(binary->bytes.data, binary->bytes.length);
    const char *name = binary_name(arena, target, sum);
    for (int i = 0; i < files->count; i++)
        if (!strcmp(files->items[i].name, name))
            return sum;
    PUSH(arena, *files, (Shipment){name, binary->bytes});
    return sum;
}

void kernels_pack(Arena *arena, Shipments *files, Session *session, Backend *backend,
                  const Processor *processors, int count) {
    LIST(Binary) binaries = {0};
    for (const Shared *shared = session->routines; shared; shared = shared->next)
        PUSH(arena, binaries, (Binary){source_text(arena, &((const Routine *)shared)->source)});
    cache_provide(arena, backend, binaries.items, binaries.count);

    Text index = {.arena = arena};
    put(&index, fingerprint(backend->target));
    put(&index, count);
    for (const Processor *processor = processors; processor < processors + count; processor++) {
        put(&index, processor->cores);
        put(&index, processor->near_bytes);
        put(&index, processor->far_bytes);
    }
    put(&index, binaries.count);
    const Binary *binary = binaries.items;
    for (const Shared *shared = session->routines; shared && binary; shared = shared->next) {
        put(&index, (int64_t)add_binary(arena, files, backend->target, binary++));
        put_source(&index, &((const Routine *)shared)->source);
    }
    put(&index, (int64_t)checksum(index.chars, index.length));
    PUSH(arena, *files,
         (Shipment){index_name(arena, backend->target), {index.chars, index.length}});
}

/* ---- Reading ---- */

typedef struct Shipped {
    Source source;
    Bytes binary;
} Shipped;

/* One target's kernels. */
typedef struct Reading {
    Arena *arena;
    const Folder *folder;
    const Backend *backend;
    const char *target;
    int rating_to_beat;
    Bytes rest; /* Of the index. */
    Processor processor;
    int rating;
    LIST(Shipped) routines;
} Reading;

static void demand_sound(bool condition) {
    if (!condition)
        fail(BALUN_INVALID, "their index is damaged");
}

static int64_t take(Reading *reading, int64_t least, int64_t most) {
    int64_t word;
    demand_sound(reading->rest.length >= WORD);
    memcpy(&word, reading->rest.data, WORD);
    reading->rest = (Bytes){reading->rest.data + WORD, reading->rest.length - WORD};
    demand_sound(least <= word && word <= most);
    return word;
}

static int64_t take_any(Reading *reading) {
    return take(reading, INT64_MIN, INT64_MAX);
}

static Source take_source(Reading *reading) {
    Source source = {.count = (int)take(reading, 0, (int64_t)reading->rest.length / WORD)};
    source.slot_count = (int)take(reading, 0, source.count);
    int64_t *numbers = NEW_ARRAY(reading->arena, int64_t, source.count);
    int *slots = NEW_ARRAY(reading->arena, int, source.count);
    for (int i = 0; i < source.count; i++) {
        numbers[i] = take_any(reading);
        slots[i] = (int)take(reading, BAKED, source.slot_count - 1);
    }
    source.numbers = numbers;
    source.slots = slots;
    source.hash = (uint64_t)take_any(reading);
    source.pattern = reading->rest.data;
    const size_t length = strnlen(source.pattern, reading->rest.length) + 1;
    demand_sound(length <= reading->rest.length);
    reading->rest = (Bytes){reading->rest.data + length, reading->rest.length - length};
    return source;
}

static void choose_processor(Reading *reading) {
    for (int64_t left = take(reading, 1, INT32_MAX); left; left--) {
        Processor processor = {reading->target, (int)take(reading, 1, MOST_CORES)};
        processor.near_bytes = take(reading, LEAST_NEAR_BYTES, INT32_MAX);
        processor.far_bytes = take(reading, 0, (int64_t)1 << 40);
        const int rating = reading->backend->rate(reading->backend, &processor);
        if (rating > reading->rating)
            reading->rating = rating, reading->processor = processor;
    }
    if (!reading->rating)
        fail(BALUN_UNSUPPORTED, "they are for another processor");
}

static void read_target(void *context) {
    Reading *reading = context;
    Arena *arena = reading->arena;
    const Bytes index =
        folder_map(arena, reading->folder, index_name(arena, reading->target), MOST_FILE_BYTES);
    reading->rest = index;
    if (take_any(reading) != fingerprint(reading->target))
        fail(BALUN_UNSUPPORTED, "another version of Balun made them");
    const uint64_t sum = checksum(index.data, index.length - WORD);
    demand_sound(!memcmp(&sum, index.data + index.length - WORD, WORD));
    choose_processor(reading);
    if (reading->rating <= reading->rating_to_beat)
        return;
    for (int64_t left = take(reading, 0, INT32_MAX); left; left--) {
        const uint64_t wanted = (uint64_t)take_any(reading);
        Shipped routine = {take_source(reading)};
        const char *name = binary_name(arena, reading->target, wanted);
        routine.binary = folder_map(arena, reading->folder, name, MOST_FILE_BYTES);
        if (checksum(routine.binary.data, routine.binary.length) != wanted)
            fail(BALUN_INVALID, "%s is damaged", name);
        PUSH(arena, reading->routines, routine);
    }
}

Seeding kernels_seed(Arena *arena, const Folder *folder, const Backend *backend, Session *session) {
    Arena *passing = arena_child(arena);
    const Names targets = folder_list(arena, folder, KERNELS_FOLDER);
    Text problems = {.arena = arena};
    Reading best = {0};
    for (int i = 0; i < targets.count; i++) {
        Reading reading = {passing, folder, backend, targets.items[i], best.rating};
        if (pass_on_if_fatal(attempt(read_target, &reading)))
            text_add(&problems, "; those for %.32s are of no use, as %s", reading.target,
                     balun_error_message());
        else if (reading.rating > best.rating)
            best = reading;
    }
    for (int i = 0; i < best.routines.count; i++)
        routine_set_binary(session_add_routine(session, &best.routines.items[i].source),
                           best.routines.items[i].binary);
    arena_release(passing);
    return (Seeding){best.rating ? arena_copy(arena, &best.processor, sizeof(Processor)) : NULL,
                     text_string(&problems)};
}
