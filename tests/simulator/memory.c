/* Device memory, and the checks of each access. */
#include "machine.h"

#include "base/integers.h"

#include <stdlib.h>
#include <string.h>

enum { ALLOCATION_ALIGNMENT = 256 };

typedef struct Allocation {
    struct Allocation *next;
    char *start;
    uintptr_t low, high; /* What kernels may touch. */
    int device;
} Allocation;

static Allocation *allocations;

void *device_allocate(int device, size_t bytes, size_t margin) {
    Allocation *allocation = malloc(sizeof *allocation);
    char *start =
        aligned_alloc(ALLOCATION_ALIGNMENT, (size_t)round_up((int64_t)bytes, ALLOCATION_ALIGNMENT));
    if (!allocation || !start) {
        free(allocation);
        free(start);
        return NULL;
    }
    *allocation = (Allocation){allocations, start, (uintptr_t)start + margin,
                               (uintptr_t)start + bytes - margin, device};
    allocations = allocation;
    return memset(start, POISON, bytes);
}

bool device_free(void *pointer) {
    for (Allocation **link = &allocations; *link; link = &(*link)->next) {
        Allocation *allocation = *link;
        if (allocation->start == pointer) {
            *link = allocation->next;
            free(allocation->start);
            free(allocation);
            return true;
        }
    }
    return false;
}

static void check_alignment(const void *pointer, int alignment, const char *instruction) {
    if ((uintptr_t)pointer & (uintptr_t)(alignment - 1))
        fault("%s is misaligned: %p is no multiple of %d", instruction, pointer, alignment);
}

/* Host memory has unknown bounds, and a caller who allocates nothing is passing that. */
void check_global(const void *pointer, int bytes, int alignment, const char *instruction) {
    check_alignment(pointer, alignment, instruction);
    const uintptr_t address = (uintptr_t)pointer;
    for (const Allocation *each = allocations; each; each = each->next)
        if (address >= each->low && address + (size_t)bytes <= each->high &&
            each->device == grid.device)
            return;
    if (allocations && !grid.on_host_memory)
        fault("%s of %d bytes at %p is outside the device's memory", instruction, bytes, pointer);
}

void check_shared(const void *pointer, int bytes, int alignment, const char *instruction) {
    const ptrdiff_t offset = (const char *)pointer - sim_place.shared;
    if (offset < 0 || offset + bytes > grid.shared_bytes)
        fault("%s of %d bytes at %td is outside the %d bytes of shared memory", instruction, bytes,
              offset, grid.shared_bytes);
    check_alignment(pointer, alignment, instruction);
}

void sim_assertion(const char *message) {
    fault("a device assertion fails: %s", message);
}

void sim_load(void *to, const void *global, int bytes) {
    check_global(global, bytes, bytes, "a load");
    memcpy(to, global, (size_t)bytes);
}

void sim_store(void *global, const void *from, int bytes) {
    check_global(global, bytes, bytes, "a store");
    memcpy(global, from, (size_t)bytes);
}

void sim_copy_async(void *shared, const void *global, int live) {
    check_shared(shared, 16, 16, "copy_async");
    check_alignment(global, 16, "copy_async");
    if (live)
        check_global(global, 16, 16, "copy_async");
    if (running->copy_count == MOST_COPIES)
        fault("a thread has more than %d copies in flight", MOST_COPIES);
    running->copies[running->copy_count].to = memset(shared, POISON, 16);
    running->copies[running->copy_count].batch = running->batches;
    running->copies[running->copy_count++].from = live ? global : NULL;
}

void sim_commit_copies(void) {
    running->batches++;
}

void sim_await_batches(int pending) {
    static const char zeros[16];
    int done = 0;
    for (; done < running->copy_count && running->copies[done].batch < running->batches - pending;
         done++) {
        const void *from = running->copies[done].from;
        memcpy(running->copies[done].to, from ? from : zeros, sizeof zeros);
    }
    running->copy_count -= done;
    memmove(running->copies, running->copies + done,
            (size_t)running->copy_count * sizeof running->copies[0]);
}

u32 sim_shared_address(const void *shared) {
    check_shared(shared, 0, 1, "shared_address");
    return SHARED_BASE + (u32)((const char *)shared - sim_place.shared);
}

/* Plain accesses are checked by the compiler's -fsanitize=alignment,bounds, which calls these. */
typedef struct SourceLocation {
    const char *file;
    unsigned line, column;
} SourceLocation;

/* NOLINTBEGIN(bugprone-reserved-identifier) */
void __wrap___ubsan_handle_type_mismatch_v1(const SourceLocation *where, void *pointer) {
    fault("an access to %p is misaligned, at line %u of the kernel", pointer, where->line);
}

void __wrap___ubsan_handle_out_of_bounds(const SourceLocation *where, uintptr_t index) {
    fault("index %d is outside its array, at line %u of the kernel", (int)index, where->line);
}
/* NOLINTEND(bugprone-reserved-identifier) */
