/* Memory and handles that are released all at once. A zeroed Arena is empty and ready. */
#ifndef BALUN_BASE_ARENA_H
#define BALUN_BASE_ARENA_H

#include <stddef.h>

typedef struct Arena {
    struct ArenaBlock *blocks;
    struct ArenaCleanup *cleanups;
    struct Arena *scratch;
    size_t used;
} Arena;

/* Zeroed memory, aligned for any type. Fails with BALUN_NO_MEMORY. */
void *arena_alloc(Arena *arena, size_t count, size_t size);
void *arena_copy(Arena *arena, const void *source, size_t size);

/* Has arena_release call cleanup(handle), latest first. On failure it is called at once. */
void arena_defer(Arena *arena, void (*cleanup)(void *handle), void *handle);

/* An arena that can be released before its parent, and otherwise is released with it. */
Arena *arena_child(Arena *parent);

/* An arena for short-lived data, emptied by each call and released with its parent. */
Arena *arena_scratch(Arena *arena);

/* Leaves the arena empty and ready again. */
void arena_release(Arena *arena);

#define NEW(arena, Type) ((Type *)arena_alloc(arena, 1, sizeof(Type)))
#define NEW_ARRAY(arena, Type, count) ((Type *)arena_alloc(arena, (size_t)(count), sizeof(Type)))

/* A growable array. Growing moves the items. */
#define LIST(Type)                                                                                 \
    struct {                                                                                       \
        Type *items;                                                                               \
        int count, capacity;                                                                       \
    }

/* Appends a value, which is evaluated first and so may itself append to the list. */
#define PUSH(arena, list, ...)                                                                     \
    do {                                                                                           \
        __typeof__(*(list).items) pushed_ = (__VA_ARGS__);                                         \
        (list).items =                                                                             \
            arena_grow(arena, (list).items, (list).count, &(list).capacity, sizeof pushed_);       \
        (list).items[(list).count++] = pushed_;                                                    \
    } while (0)

/* Appends zeroed items until there are at least `length`. */
#define EXTEND(arena, list, length)                                                                \
    while ((list).count < (length))                                                                \
    PUSH(arena, list, (__typeof__(*(list).items)){0})

/* Makes room for one more item. */
void *arena_grow(Arena *arena, void *items, int count, int *capacity, size_t size);

#endif
