/* The simulated GPU. Threads are fibres, and one launch runs at a time. */
#ifndef BALUN_SIMULATOR_MACHINE_H
#define BALUN_SIMULATOR_MACHINE_H

#include "instructions.h"

#include <setjmp.h>
#include <stdbool.h>
#include <stddef.h>

enum {
    WARP = 32,
    WARPGROUP = 128,
    MOST_THREADS = 1024,
    MOST_SHARED_BYTES = 227 * 1024,
    LARGEST_CLUSTER = 8,
    NAMED_BARRIERS = 16,
    MOST_MBARRIERS = 64,
    SHARED_BASE = 1024, /* The address at which a block's own shared memory starts. */
    MOST_COPIES = 128,
    POISON = 0xff, /* Reads as NaN. */
};

/* Threads wait for one of these to change. */
typedef unsigned Event;

typedef struct Barrier {
    int arrived, expected;
    Event opened;
} Barrier;

typedef struct Thread {
    jmp_buf resume, start;
    struct Warp *warp;
    int index;
    bool started, finished;
    const Event *event; /* It cannot run while this equals `seen`. */
    Event seen;
    const char *awaited;
    int vain_peeks;
    int copy_count; /* Of copy_async, not yet awaited. */
    int batches;    /* Of copies, closed so far. */
    struct {
        void *to;
        const void *from; /* Null for zeros. */
        int batch;
    } copies[MOST_COPIES];
} Thread;

typedef struct Warp {
    struct Block *block;
    Thread *lanes[WARP];
    Barrier meeting;
    const char *instruction; /* That its lanes are meeting at. */
    void *operands[WARP];
    int registers;
    struct WgmmaQueue *wgmmas;
} Warp;

/* Bytes on their way to shared memory. */
typedef struct Transfer {
    char *to;
    const void *from; /* Or else `value`. */
    float value;
    int bytes;
} Transfer;

typedef struct Mbarrier {
    const u64 *word;
    int expected, pending, bytes, parity;
    Event changed;
    Transfer *transfers;
    int transfer_count, transfer_capacity;
} Mbarrier;

typedef struct Block {
    struct Cluster *cluster;
    int index, running_threads;
    char *shared;
    char *fenced; /* Shared memory as asynchronous readers see it. */
    Barrier barriers[NAMED_BARRIERS];
    Mbarrier mbarriers[MOST_MBARRIERS];
    int mbarrier_count;
    int spare_registers;
    Event registers_freed;
    char *mapping;
    Warp warps[MOST_THREADS / WARP];
} Block;

typedef struct Cluster {
    Block *blocks[LARGEST_CLUSTER];
    int running_blocks;
    Barrier barrier;
} Cluster;

typedef struct Grid {
    const SimulatedKernel *kernel;
    const void *arguments;
    int blocks, threads, shared_bytes;
    int device, multiprocessors, seed;
    bool on_host_memory; /* Whose bounds are unknown. */
} Grid;

extern Grid grid;
extern Thread *running;

/* threads.c */

/* Returns what went wrong, or NULL. */
const char *run_grid(const Grid *launched);

/* Ends the launch, naming the running thread. */
_Noreturn void fault(const char *format, ...) __attribute__((format(printf, 1, 2)));

void await_change(const Event *event, const char *what);
void let_others_run(void);
unsigned random_below(unsigned limit);
void *allocated(void *pointer); /* Faults if it is null. */

/* synchronise.c */

/* Waits for the whole warp to reach `instruction`. The last lane to come calls `execute`, unless
 * that is NULL, with the operands of all in Warp.operands. */
void meet_warp(const char *instruction, void *operands, void (*execute)(Warp *warp));

/* memory.c */

void check_shared(const void *pointer, int bytes, int alignment, const char *instruction);
void check_global(const void *pointer, int bytes, int alignment, const char *instruction);
void *device_allocate(int device, size_t bytes, size_t margin);
bool device_free(void *pointer);

/* tensor_cores.c */

bool has_wgmma_in_flight(const Warp *warp);
void forget_wgmmas(Warp *warp);

#endif
