#include "model/weights.h"

#include "base/integers.h"
#include "lower/operator.h"
#include "model/json.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_HEADER_BYTES = 16 << 20 };

static const char *const stored_names[DTYPE_COUNT] = {
    [BOOL] = "BOOL", [U8] = "U8",   [I8] = "I8",     [I16] = "I16", [I32] = "I32",
    [I64] = "I64",   [F16] = "F16", [BF16] = "BF16", [F32] = "F32", [F64] = "F64",
};

static DType stored_dtype(const Json *entry) {
    const char *name = json_member(entry, "dtype", JSON_STRING)->string;
    for (DType dtype = 0; dtype < DTYPE_COUNT; dtype++)
        if (!strcmp(name, stored_names[dtype]))
            return dtype;
    fail(BALUN_INVALID, "'%.128s' has the unknown element type '%.16s'", entry->key, name);
}

/* Returns how many there are. */
static int read_integers(const Json *entry, const char *key, int64_t *values, int most) {
    const Json *list = json_member(entry, key, JSON_ARRAY);
    DEMAND(list->parts.count <= most, "the %s of '%.128s' has more than %d items", key, entry->key,
           most);
    for (int i = 0; i < list->parts.count; i++)
        values[i] = json_of_kind(&list->parts.items[i], JSON_INTEGER, key)->integer;
    return list->parts.count;
}

static Weight read_weight(const Json *entry, Bytes data) {
    const DType dtype = stored_dtype(entry);
    Shape shape = {0};
    shape.rank = read_integers(entry, "shape", shape.dim, MAX_RANK);
    check_shape(&shape);
    Weight weight = {entry->key, {dtype_name(dtype), shape.rank}};
    memcpy(weight.type.sizes, shape.dim, sizeof weight.type.sizes);
    weight.type.bytes = shape_elements(&shape) * dtype_size(dtype);

    int64_t span[2];
    DEMAND(read_integers(entry, "data_offsets", span, 2) == 2 && 0 <= span[0] &&
               span[0] <= span[1] && (size_t)span[1] <= data.length &&
               span[1] - span[0] == weight.type.bytes,
           "the data of '%.128s' lies outside the file, or does not fit its shape", entry->key);
    weight.data = data.data + span[0];
    DEMAND(!weight.type.bytes || alignment_of((uintptr_t)weight.data) >= dtype_size(dtype),
           "the data of '%.128s' is not aligned to its elements", entry->key);
    return weight;
}

Weights weights_read(Arena *arena, Bytes file) {
    uint64_t length = UINT64_MAX;
    if (file.length >= sizeof length)
        memcpy(&length, file.data, sizeof length);
    DEMAND(length <= MOST_HEADER_BYTES && length <= file.length - sizeof length,
           "its header is longer than the file, or than the limit of %d MiB",
           MOST_HEADER_BYTES >> 20);
    const Json header = json_parse(arena, file.data + sizeof length, length);
    json_of_kind(&header, JSON_OBJECT, "the header");
    const Bytes data = {file.data + sizeof length + length, file.length - sizeof length - length};
    Weights weights = {0};
    for (int i = 0; i < header.parts.count; i++)
        if (strcmp(header.parts.items[i].key, "__metadata__") != 0)
            PUSH(arena, weights, read_weight(&header.parts.items[i], data));
    return weights;
}

/* So that no odd length spoils the alignment of those after it. */
static int roundest_first(const void *first, const void *second) {
    const Weight *a = first, *b = second;
    const int order =
        alignment_of((uintptr_t)b->type.bytes) - alignment_of((uintptr_t)a->type.bytes);
    return order ? order : strverscmp(a->name, b->name);
}

void weights_write(Arena *arena, const Folder *folder, const char *name, Weights weights) {
    if (weights.count)
        qsort(weights.items, (size_t)weights.count, sizeof(Weight), roundest_first);
    Bytes *pieces = NEW_ARRAY(arena, Bytes, 2 + weights.count);
    Text header = {.arena = arena};
    text_add(&header, "{");
    long long offset = 0;
    for (int i = 0; i < weights.count; i++) {
        const Weight *weight = &weights.items[i];
        text_add(&header, "%s\"%s\":{\"dtype\":\"%s\",\"shape\":[", i ? "," : "", weight->name,
                 stored_names[dtype_named(weight->type.dtype)]);
        for (int axis = 0; axis < weight->type.rank; axis++)
            text_add(&header, "%s%lld", axis ? "," : "", (long long)weight->type.sizes[axis]);
        text_add(&header, "],\"data_offsets\":[%lld,%lld]}", offset, offset + weight->type.bytes);
        offset += weight->type.bytes;
        pieces[2 + i] = (Bytes){weight->data, (size_t)weight->type.bytes};
    }
    text_add(&header, "}");
    while ((sizeof(uint64_t) + header.length) % WEIGHT_ALIGNMENT)
        text_add(&header, " ");
    const uint64_t length = header.length;
    pieces[0] = (Bytes){(const char *)&length, sizeof length};
    pieces[1] = (Bytes){header.chars, header.length};
    folder_write(folder, name, pieces, 2 + weights.count);
}
