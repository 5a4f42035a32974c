/* A file is a magic string, a version, the length of a header, the header (a Python dictionary such
 * as {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }), and the elements. */
#include "npy.h"

#include "base/text.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define MAGIC "\x93NUMPY"
enum { MAGIC_BYTES = 6, MOST_HEADER_BYTES = 1 << 20, LINE_BYTES = 64 };

typedef struct Type {
    const char *dtype, *code;
    size_t bytes;
} Type;

/* V2 is how NumPy saves the bfloat16 of ml_dtypes and JAX. */
static const Type types[] = {
    {"bool", "b1", 1}, {"u8", "u1", 1},  {"i8", "i1", 1},   {"i16", "i2", 2}, {"i32", "i4", 4},
    {"i64", "i8", 8},  {"f16", "f2", 2}, {"bf16", "V2", 2}, {"f32", "f4", 4}, {"f64", "f8", 8},
};

void *tensor_memory(Arena *arena, size_t bytes) {
    char *memory = arena_alloc(arena, bytes + LINE_BYTES, 1);
    return memory + -(uintptr_t)memory % LINE_BYTES;
}

static void close_file(void *file) {
    (void)fclose(file);
}

/* ---- The header ---- */

typedef struct Header {
    const char *at;
    const char *code;
    int fortran_order; /* Like the rank, -1 until it is read. */
    balun_tensor tensor;
} Header;

static bool take(Header *header, const char *word) {
    header->at += strspn(header->at, " \t\r\n");
    const bool found = !strncmp(header->at, word, strlen(word));
    header->at += found ? strlen(word) : 0;
    return found;
}

static void expect(const Header *header, bool condition) {
    if (!condition)
        fail(BALUN_INVALID, "its header is damaged at '%.*s'",
             (int)strspn(header->at, "abcdefghijklmnopqrstuvwxyz0123456789_'\":,()<>-. ") % 40,
             header->at);
}

static const char *read_string(Arena *arena, Header *header) {
    expect(header, take(header, "'") || take(header, "\""));
    const char *start = header->at, *end = strchr(start, start[-1]);
    expect(header, end);
    header->at = end + 1;
    return formatted(arena, "%.*s", (int)(end - start), start);
}

static void read_shape(Header *header) {
    balun_tensor *tensor = &header->tensor;
    expect(header, take(header, "("));
    for (tensor->rank = 0; !take(header, ")"); tensor->rank++) {
        expect(header, *header->at >= '0' && *header->at <= '9');
        if (tensor->rank == BALUN_MAX_RANK)
            fail(BALUN_INVALID, "it has more than %d axes", BALUN_MAX_RANK);
        tensor->sizes[tensor->rank] = strtoll(header->at, (char **)&header->at, 10);
        take(header, "L"); /* From Python 2. */
        expect(header, take(header, ",") || *header->at == ')');
    }
}

static Header parse_header(Arena *arena, const char *text) {
    Header header = {text, .fortran_order = -1, .tensor.rank = -1};
    expect(&header, take(&header, "{"));
    while (!take(&header, "}")) {
        const char *key = read_string(arena, &header);
        expect(&header, take(&header, ":"));
        if (!strcmp(key, "descr")) {
            if (take(&header, "["))
                fail(BALUN_INVALID, "it holds records with fields, not plain numbers");
            header.code = read_string(arena, &header);
        } else if (!strcmp(key, "fortran_order")) {
            header.fortran_order = take(&header, "True");
            expect(&header, header.fortran_order || take(&header, "False"));
        } else {
            expect(&header, !strcmp(key, "shape"));
            read_shape(&header);
        }
        expect(&header, take(&header, ",") || *header.at == '}');
    }
    if (!header.code || header.fortran_order < 0 || header.tensor.rank < 0)
        fail(BALUN_INVALID, "its header lacks 'descr', 'fortran_order' or 'shape'");
    return header;
}

/* ---- Reading ---- */

static void read_exactly(FILE *file, void *to, size_t bytes, const char *what) {
    const size_t found = fread(to, 1, bytes, file);
    if (ferror(file))
        fail(BALUN_INVALID, "%s", strerror(errno));
    if (found < bytes)
        fail(BALUN_INVALID, "it is truncated: its %s has %zu of %zu bytes", what, found, bytes);
}

static Header read_header(Arena *arena, FILE *file) {
    char start[MAGIC_BYTES + 2] = {0};
    if (fread(start, 1, sizeof start, file) < sizeof start && ferror(file))
        fail(BALUN_INVALID, "%s", strerror(errno));
    if (!memcmp(start, "PK", 2))
        fail(BALUN_INVALID, "it is a zip archive, as from numpy.savez or torch.save. Save each "
                            "array with numpy.save");
    if (memcmp(start, MAGIC, MAGIC_BYTES) != 0)
        fail(BALUN_INVALID, "it is not a .npy file. Save the array with numpy.save");
    const int major = (unsigned char)start[MAGIC_BYTES];
    if (major < 1 || major > 3)
        fail(BALUN_INVALID, "it is in version %d of the .npy format, and only 1 to 3 are known",
             major);
    uint32_t length = 0;
    read_exactly(file, &length, major == 1 ? 2 : 4, "header");
    if (length > MOST_HEADER_BYTES)
        fail(BALUN_INVALID, "its header is longer than 1 MiB");
    char *text = NEW_ARRAY(arena, char, length + 1);
    read_exactly(file, text, length, "header");
    return parse_header(arena, text);
}

static void swap_bytes(char *data, size_t bytes, size_t element) {
    for (char *at = data; at < data + bytes; at += element) {
        for (size_t low = 0, high = element - 1; low < high; low++, high--) {
            const char held = at[low];
            at[low] = at[high];
            at[high] = held;
        }
    }
}

/* In Fortran's order the first axis varies fastest. */
static void *in_row_major(Arena *arena, const balun_tensor *tensor, size_t element) {
    char *to = tensor_memory(arena, tensor->bytes);
    for (size_t from = 0; from < tensor->bytes / element; from++) {
        size_t rest = from, position = 0;
        for (int axis = 0; axis < tensor->rank; axis++) {
            const size_t size = (size_t)tensor->sizes[axis];
            position = position * size + rest % size;
            rest /= size;
        }
        memcpy(to + position * element, (char *)tensor->data + from * element, element);
    }
    return to;
}

typedef struct Reading {
    Arena *arena;
    const char *path;
    balun_tensor tensor;
} Reading;

static void read_array(void *context) {
    Reading *reading = context;
    FILE *file = fopen(reading->path, "rbe");
    if (!file)
        fail(BALUN_INVALID, "%s", strerror(errno));
    arena_defer(reading->arena, close_file, file);
    const Header header = read_header(reading->arena, file);
    balun_tensor *tensor = &reading->tensor;
    *tensor = header.tensor;
    tensor->dtype = header.code;
    const Type *type = types;
    while (strcmp(type->code, header.code + strspn(header.code, "<>|=")) != 0)
        if (++type == types + COUNT_OF(types))
            return;

    tensor->dtype = type->dtype;
    tensor->bytes = type->bytes;
    for (int axis = 0; axis < tensor->rank; axis++)
        if (__builtin_mul_overflow(tensor->bytes, tensor->sizes[axis], &tensor->bytes) ||
            tensor->bytes >> 48)
            fail(BALUN_INVALID, "its shape is impossibly large");
    struct stat status;
    if (!fstat(fileno(file), &status) && S_ISREG(status.st_mode) &&
        tensor->bytes > (size_t)status.st_size) /* Before a damaged shape takes all the memory. */
        fail(BALUN_INVALID, "it is truncated: its shape needs %zu bytes", tensor->bytes);
    tensor->data = tensor_memory(reading->arena, tensor->bytes);
    read_exactly(file, tensor->data, tensor->bytes, "data");
    if (*header.code == '>')
        swap_bytes(tensor->data, tensor->bytes, type->bytes);
    if (header.fortran_order)
        tensor->data = in_row_major(reading->arena, tensor, type->bytes);
}

balun_tensor npy_read(Arena *arena, const char *path) {
    Reading reading = {arena, path};
    const balun_status status = attempt(read_array, &reading);
    if (status)
        fail(status, "cannot read %s: %s", path, balun_error_message());
    return reading.tensor;
}

/* ---- Writing ---- */

static balun_tensor widened(Arena *arena, balun_tensor tensor) {
    const uint16_t *halves = tensor.data;
    uint32_t *floats = tensor.data = tensor_memory(arena, 2 * tensor.bytes);
    for (size_t i = 0; i < tensor.bytes / 2; i++)
        floats[i] = (uint32_t)halves[i] << 16;
    tensor.bytes *= 2;
    tensor.dtype = "f32";
    return tensor;
}

void npy_write(Arena *arena, const char *path, const balun_tensor *given) {
    const balun_tensor tensor = strcmp(given->dtype, "bf16") ? *given : widened(arena, *given);
    const Type *type = types;
    while (strcmp(type->dtype, tensor.dtype) != 0)
        type++;
    Text header = {.arena = arena};
    text_add(&header, "{'descr': '%c%s', 'fortran_order': False, 'shape': (",
             type->bytes == 1 ? '|' : '<', type->code);
    for (int axis = 0; axis < tensor.rank; axis++)
        text_add(&header, "%s%lld", axis ? ", " : "", (long long)tensor.sizes[axis]);
    text_add(&header, "%s), }", tensor.rank == 1 ? "," : "");
    static const char start[MAGIC_BYTES + 2] = MAGIC "\1";
    while ((sizeof start + sizeof(uint16_t) + header.length + 1) % LINE_BYTES)
        text_add(&header, " ");
    text_add(&header, "\n");
    const uint16_t length = (uint16_t)header.length;

    FILE *file = fopen(path, "wbe");
    const bool written = file && fwrite(start, sizeof start, 1, file) &&
                         fwrite(&length, sizeof length, 1, file) &&
                         fputs(header.chars, file) >= 0 &&
                         fwrite(tensor.data, 1, tensor.bytes, file) == tensor.bytes;
    if (!file || fclose(file) || !written)
        fail(BALUN_INVALID, "cannot write %s: %s", path, strerror(errno));
}
