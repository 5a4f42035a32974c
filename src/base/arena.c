#include "base/arena.h"

#include "base/failure.h"
#include "base/interrupt.h"
#include "base/poison.h"

#include <limits.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

/* Before each piece, so that AddressSanitizer sees an overrun from one to the next. */
enum { GAP = CHECKS_ADDRESSES ? 64 : 0 };

enum { SMALLEST_BLOCK = 16 << 10, LARGEST_SHARED_BLOCK = 1 << 20 };

typedef struct ArenaBlock {
    struct ArenaBlock *previous;
    size_t capacity;
    alignas(max_align_t) char bytes[];
} ArenaBlock;

typedef struct ArenaCleanup {
    struct ArenaCleanup *previous;
    void (*cleanup)(void *handle);
    void *handle;
} ArenaCleanup;

static void *try_alloc(Arena *arena, size_t wanted) {
    const size_t bytes = (GAP + wanted + alignof(max_align_t) - 1) & ~(alignof(max_align_t) - 1);
    ArenaBlock *block = arena->blocks;
    if (!block || block->capacity - arena->used < bytes) {
        size_t capacity = block ? 2 * block->capacity : SMALLEST_BLOCK;
        capacity = capacity > LARGEST_SHARED_BLOCK ? LARGEST_SHARED_BLOCK : capacity;
        capacity = capacity < bytes ? bytes : capacity;
        block = malloc(sizeof *block + capacity);
        if (!block)
            return NULL;
        *block = (ArenaBlock){arena->blocks, capacity};
        ASAN_POISON_MEMORY_REGION(block->bytes, capacity);
        arena->blocks = block;
        arena->used = 0;
    }
    char *piece = block->bytes + arena->used + GAP;
    arena->used += bytes;
    ASAN_UNPOISON_MEMORY_REGION(piece, wanted);
    return memset(piece, 0, wanted);
}

void *arena_alloc(Arena *arena, size_t count, size_t size) {
    size_t bytes;
    const bool too_large = __builtin_mul_overflow(count, size, &bytes) || bytes > SIZE_MAX / 2;
    if (!arena->blocks || arena->blocks->capacity - arena->used < bytes)
        check_interrupt();
    void *memory = too_large ? NULL : try_alloc(arena, bytes);
    if (!memory)
        fail(BALUN_NO_MEMORY, "out of memory: could not allocate %zu x %zu bytes", count, size);
    return memory;
}

void *arena_copy(Arena *arena, const void *source, size_t size) {
    void *copy = arena_alloc(arena, 1, size);
    return size ? memcpy(copy, source, size) : copy;
}

void arena_defer(Arena *arena, void (*cleanup)(void *handle), void *handle) {
    ArenaCleanup *entry = try_alloc(arena, sizeof *entry);
    if (!entry) {
        cleanup(handle);
        fail(BALUN_NO_MEMORY, "out of memory");
    }
    *entry = (ArenaCleanup){arena->cleanups, cleanup, handle};
    arena->cleanups = entry;
}

static void release_arena(void *arena) {
    arena_release(arena);
}

Arena *arena_child(Arena *parent) {
    Arena *child = NEW(parent, Arena);
    arena_defer(parent, release_arena, child);
    return child;
}

Arena *arena_scratch(Arena *arena) {
    if (!arena->scratch)
        arena->scratch = NEW(arena, Arena);
    arena_release(arena->scratch);
    return arena->scratch;
}

void arena_release(Arena *arena) {
    const Arena released = *arena;
    *arena = (Arena){0};
    if (released.scratch)
        arena_release(released.scratch);
    for (const ArenaCleanup *entry = released.cleanups; entry; entry = entry->previous)
        entry->cleanup(entry->handle);
    for (ArenaBlock *block = released.blocks, *previous; block; block = previous) {
        previous = block->previous;
        free(block);
    }
}

void *arena_grow(Arena *arena, void *items, int count, int *capacity, size_t size) {
    if (count < *capacity)
        return items;
    if (count > INT_MAX / 2)
        fail(BALUN_NO_MEMORY, "out of memory: a list has grown to %d items", count);
    const int wanted = count ? 2 * count : 4;
    void *grown = arena_alloc(arena, (size_t)wanted, size);
    *capacity = wanted;
    return count ? memcpy(grown, items, (size_t)count * size) : grown;
}
