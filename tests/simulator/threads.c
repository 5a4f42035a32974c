/* Runs a grid. A few clusters are resident at once, and start in order of index as on a GPU.
 *
 * The schedule is as uneven as a GPU's may be: a random warp runs until it can go no further or is
 * pre-empted, and its lanes take their turns in a random order. */
#undef _FORTIFY_SOURCE /* Its longjmp refuses to change stacks. */
#include "machine.h"

#include "base/integers.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

enum {
    MOST_RESIDENT_CLUSTERS = 4,
    STACK_BYTES = 256 * 1024,
    GUARD_BYTES = 256 * 1024,
    SHARED_ROOM = 256 * 1024,
    SHARED_ALIGNMENT = 128,
    REGISTER_FILE = 65536,
    TURNS_PER_PREEMPTION = 1024,
};

Grid grid;
Thread *running;
ThreadPlace sim_place;

static Cluster clusters[MOST_RESIDENT_CLUSTERS];
static int resident_clusters, next_block, lane_step;
static uint64_t random_state;
static jmp_buf launcher;
static char message[512];

unsigned random_below(unsigned limit) {
    random_state = random_state * UINT64_C(6364136223846793005) + 1;
    return (unsigned)((random_state >> 32) * limit >> 32);
}

_Noreturn void fault(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const size_t length = (size_t)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    if (running && length < sizeof message)
        snprintf(message + length, sizeof message - length, " (thread %d of block %d, seed %d)",
                 running->index, running->warp->block->index, grid.seed);
    _longjmp(launcher, 1);
}

void *allocated(void *pointer) {
    if (!pointer || pointer == MAP_FAILED)
        fault("the simulator is out of memory");
    return pointer;
}

static char *mapped(size_t bytes, int protection) {
    return allocated(
        mmap(NULL, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
}

static int warps_per_block(void) {
    return grid.threads / WARP;
}

static int resident_warps(void) {
    return resident_clusters * grid.kernel->cluster * warps_per_block();
}

/* NULL once the last blocks are running and its place is empty. */
static Warp *resident_warp(int number) {
    const int block = number / warps_per_block(), size = grid.kernel->cluster;
    const Cluster *cluster = &clusters[block / size];
    if (!cluster->running_blocks)
        return NULL;
    return &cluster->blocks[block % size]->warps[number % warps_per_block()];
}

static Thread *ready_lane(const Warp *warp, int after) {
    for (int turn = 1; warp && turn <= WARP; turn++) {
        Thread *thread = warp->lanes[(after + turn * lane_step) % WARP];
        if (!thread->finished && (!thread->event || *thread->event != thread->seen))
            return thread;
    }
    return NULL;
}

/* Names the first thread that waits for each kind of thing. */
static _Noreturn void end_launch(void) {
    char waits[400] = "";
    for (int number = 0; number < resident_warps(); number++) {
        const Warp *warp = resident_warp(number);
        for (int lane = 0; warp && lane < WARP; lane++) {
            const Thread *thread = warp->lanes[lane];
            const size_t length = strlen(waits);
            if (!thread->finished && !strstr(waits, thread->awaited))
                snprintf(waits + length, sizeof waits - length, "; thread %d of block %d is at %s",
                         thread->index, warp->block->index, thread->awaited);
        }
    }
    running = NULL;
    if (*waits)
        fault("deadlock with seed %d%s", grid.seed, waits);
    _longjmp(launcher, 1);
}

static _Noreturn void run_next(bool same_warp) {
    Thread *next = NULL;
    if (same_warp && random_below(TURNS_PER_PREEMPTION))
        next = ready_lane(running->warp, running->index);
    if (!next) {
        const int warps = resident_warps(), first = (int)random_below((unsigned)warps);
        lane_step = 2 * (int)random_below(WARP / 2) + 1;
        for (int i = 0; !next && i < warps; i++)
            next = ready_lane(resident_warp((first + i) % warps), (int)random_below(WARP));
    }
    if (!next)
        end_launch();
    const Block *block = next->warp->block;
    running = next;
    sim_place = (ThreadPlace){next->index, block->index, grid.blocks, block->shared};
    next->event = NULL;
    _longjmp(next->started ? next->resume : next->start, 1);
}

void await_change(const Event *event, const char *what) {
    running->event = event;
    running->seen = *event;
    running->awaited = what;
    running->vain_peeks = 0;
    if (!_setjmp(running->resume))
        run_next(true);
}

void let_others_run(void) {
    if (!_setjmp(running->resume))
        run_next(false);
}

static void finish_block(const Block *block) {
    for (const char *byte = block->shared + grid.shared_bytes;
         byte < block->mapping + GUARD_BYTES + SHARED_ROOM; byte++)
        if ((unsigned char)*byte != POISON)
            fault("shared memory was written past its end");
    for (int id = 0; id < NAMED_BARRIERS; id++)
        if (block->barriers[id].arrived)
            fault("the block ended with arrivals left on barrier %d", id);
    for (int i = 0; i < block->mbarrier_count; i++)
        if (block->mbarriers[i].transfer_count)
            fault("the block ended with bytes on their way to it");
    for (int i = 0; i < warps_per_block(); i++)
        if (has_wgmma_in_flight(&block->warps[i]))
            fault("the block ended with a wgmma in flight");
}

static void start_cluster(Cluster *cluster);

static ucontext_t creator;
static Thread *created;

/* This frame stays at the bottom of the fibre's stack for good, so `start` can be used again even
 * after a fault. Unlike swapcontext, longjmp makes no system call. */
static void fibre(void) {
    if (!_setjmp(created->start))
        setcontext(&creator);
    running->started = true;
    grid.kernel->body(grid.arguments);
    running->finished = true;
    Block *block = running->warp->block;
    if (--block->running_threads == 0) {
        finish_block(block);
        if (--block->cluster->running_blocks == 0)
            start_cluster(block->cluster);
        run_next(false);
    }
    run_next(true);
}

static Thread *create_thread(Warp *warp, int index) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = mapped(STACK_BYTES, PROT_READ | PROT_WRITE);
    /* Staggered, or the tops of all stacks would share a few sets of the processor's cache. */
    context.uc_stack.ss_size = (size_t)(STACK_BYTES - index % 32 * 128);
    makecontext(&context, fibre, 0);
    created = allocated(calloc(1, sizeof *created));
    created->warp = warp;
    created->index = index;
    swapcontext(&creator, &context);
    return created;
}

static Block *create_block(Cluster *cluster) {
    Block *block = allocated(calloc(1, sizeof *block));
    block->cluster = cluster;
    block->fenced = allocated(malloc(MOST_SHARED_BYTES));
    block->mapping = mapped(GUARD_BYTES + SHARED_ROOM + GUARD_BYTES, PROT_NONE);
    if (mprotect(block->mapping + GUARD_BYTES, SHARED_ROOM, PROT_READ | PROT_WRITE))
        fault("the simulator is out of memory");
    return block;
}

/* What the compiler may give each thread, under the kernel's launch bounds. */
static int launch_registers(void) {
    const int64_t threads = round_up(grid.threads, WARPGROUP) * grid.kernel->resident_blocks;
    return (int)min_of(REGISTER_FILE / threads / 8 * 8, 256);
}

static void start_block(Block *block) {
    const size_t bytes = (size_t)round_up(grid.shared_bytes, SHARED_ALIGNMENT);
    block->index = next_block++;
    block->running_threads = grid.threads;
    block->shared = block->mapping + GUARD_BYTES + SHARED_ROOM - bytes;
    memset(block->shared, POISON, bytes);
    memset(block->fenced, POISON, bytes);
    memset(block->barriers, 0, sizeof block->barriers);
    block->mbarrier_count = block->spare_registers = 0;
    for (int index = 0; index < grid.threads; index++) {
        Warp *warp = &block->warps[index / WARP];
        Thread **thread = &warp->lanes[index % WARP];
        if (!*thread)
            *thread = create_thread(warp, index);
        (*thread)->started = (*thread)->finished = false;
        (*thread)->event = NULL;
        (*thread)->vain_peeks = (*thread)->copy_count = 0;
    }
    for (Warp *warp = block->warps; warp < block->warps + warps_per_block(); warp++) {
        warp->block = block;
        warp->meeting = (Barrier){0};
        warp->registers = launch_registers();
        forget_wgmmas(warp);
    }
}

static void start_cluster(Cluster *cluster) {
    cluster->running_blocks = next_block < grid.blocks ? grid.kernel->cluster : 0;
    cluster->barrier = (Barrier){0};
    for (int rank = 0; rank < cluster->running_blocks; rank++) {
        if (!cluster->blocks[rank])
            cluster->blocks[rank] = create_block(cluster);
        start_block(cluster->blocks[rank]);
    }
}

static void on_signal(int number, siginfo_t *information, void *context) {
    (void)context;
    if (number == SIGFPE)
        fault("an integer division traps");
    fault("illegal address %p, %td bytes from the start of shared memory", information->si_addr,
          (char *)information->si_addr - sim_place.shared);
}

const char *run_grid(const Grid *launched) {
    grid = *launched;
    running = NULL;
    next_block = 0;
    *message = '\0';
    random_state = hash_bytes(HASH_SEED, &grid.seed, sizeof grid.seed);
    resident_clusters =
        (int)min_of(ceil_div(grid.multiprocessors, grid.kernel->cluster), MOST_RESIDENT_CLUSTERS);

    const struct sigaction trap = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO | SA_NODEFER};
    static struct sigaction usual_segv, usual_fpe;
    sigaction(SIGSEGV, &trap, &usual_segv);
    sigaction(SIGFPE, &trap, &usual_fpe);
    if (!_setjmp(launcher)) {
        for (int i = 0; i < resident_clusters; i++)
            start_cluster(&clusters[i]);
        run_next(false);
    }
    sigaction(SIGSEGV, &usual_segv, NULL);
    sigaction(SIGFPE, &usual_fpe, NULL);
    return *message ? message : NULL;
}
