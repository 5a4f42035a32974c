/* Barriers of every kind, and the transfers that complete on an mbarrier. A transfer poisons its
 * destination at once, and lands only when some thread would otherwise have to wait for it. */
#include "machine.h"

#include <stdlib.h>
#include <string.h>

enum { MBARRIER_LIMIT = 1 << 20, PEEKS_BEFORE_SLEEP = 64 };

static const u64 MBARRIER_MARK = 0xffbaffbaffbaffbaULL;

/* Returns whether this was the last arrival. */
static bool arrive(Barrier *barrier, int expected) {
    if (barrier->arrived && barrier->expected != expected)
        fault("a barrier expects both %d and %d threads", barrier->expected, expected);
    barrier->expected = expected;
    if (++barrier->arrived < expected)
        return false;
    barrier->arrived = 0;
    barrier->opened++;
    return true;
}

void meet_warp(const char *instruction, void *operands, void (*execute)(Warp *warp)) {
    Warp *warp = running->warp;
    if (warp->meeting.arrived && warp->instruction != instruction)
        fault("a warp diverges between %s and %s", warp->instruction, instruction);
    warp->instruction = instruction;
    warp->operands[running->index % WARP] = operands;
    if (!arrive(&warp->meeting, WARP))
        await_change(&warp->meeting.opened, instruction);
    else if (execute)
        execute(warp);
}

void sim_sync_warp(void) {
    meet_warp("sync_warp", NULL, NULL);
}

typedef struct Shuffle {
    u32 given, taken;
    int lane;
} Shuffle;

static void shuffle(Warp *warp) {
    for (int lane = 0; lane < WARP; lane++) {
        Shuffle *own = warp->operands[lane];
        own->taken = ((const Shuffle *)warp->operands[own->lane & (WARP - 1)])->given;
    }
}

u32 sim_shuffle(u32 word, int lane) {
    Shuffle operands = {word, 0, lane};
    meet_warp("a shuffle", &operands, shuffle);
    return operands.taken;
}

void sim_barrier(int id, int threads) {
    if (id < 0 || id >= NAMED_BARRIERS || threads % WARP || threads > grid.threads)
        fault("there is no barrier %d for %d threads", id, threads);
    Barrier *barrier = &running->warp->block->barriers[id];
    if (!arrive(barrier, threads ? threads : grid.threads))
        await_change(&barrier->opened, id ? "a named barrier" : "sync_block");
}

void sim_sync_cluster(void) {
    Barrier *barrier = &running->warp->block->cluster->barrier;
    if (!arrive(barrier, grid.threads * grid.kernel->cluster))
        await_change(&barrier->opened, "sync_cluster");
}

void sim_set_registers(int count, int grows) {
    Warp *warp = running->warp;
    Block *block = warp->block;
    if (running->index % WARP == 0) {
        const int change = count - warp->registers;
        if (count % 8 || count < 24 || count > 256 || (grows ? change < 0 : change > 0))
            fault("setmaxnreg cannot go from %d registers to %d", warp->registers, count);
        while (block->spare_registers < change)
            await_change(&block->registers_freed, "grow_registers");
        block->spare_registers -= change;
        block->registers_freed++;
        warp->registers = count;
    }
    meet_warp("setmaxnreg", NULL, NULL);
}

static Event posted;

/* A thread that keeps peeking sleeps until the next post, so that deadlock shows. */
u64 sim_peek(const u64 *global) {
    check_global(global, sizeof *global, sizeof *global, "peek");
    if (running->seen != posted)
        running->vain_peeks = 0;
    running->seen = posted;
    if (++running->vain_peeks > PEEKS_BEFORE_SLEEP)
        await_change(&posted, "a loop of peeks");
    return *global;
}

void sim_post(u64 *global, u64 word) {
    check_global(global, sizeof *global, sizeof *global, "post");
    let_others_run();
    *global = word;
    posted++;
}

static Mbarrier *find_mbarrier(Block *block, const u64 *word) {
    for (int i = 0; i < block->mbarrier_count; i++)
        if (block->mbarriers[i].word == word)
            return &block->mbarriers[i];
    return NULL;
}

static Mbarrier *mbarrier_at(Block *block, const u64 *word) {
    Mbarrier *barrier = find_mbarrier(block, word);
    if (!barrier || *word != MBARRIER_MARK)
        fault("an mbarrier of block %d is %s", block->index,
              barrier ? "overwritten" : "not initialised");
    return barrier;
}

void sim_mbarrier_init(u64 *word, int arrivals) {
    Block *block = running->warp->block;
    check_shared(word, sizeof *word, sizeof *word, "mbarrier_init");
    if (find_mbarrier(block, word) || block->mbarrier_count == MOST_MBARRIERS)
        fault("an mbarrier is initialised twice, or there are more than %d", MOST_MBARRIERS);
    if (arrivals < 1 || arrivals >= MBARRIER_LIMIT)
        fault("an mbarrier cannot count %d arrivals", arrivals);
    Mbarrier *barrier = &block->mbarriers[block->mbarrier_count++];
    *barrier = (Mbarrier){word, arrivals, arrivals, .transfers = barrier->transfers,
                          .transfer_capacity = barrier->transfer_capacity};
    *word = MBARRIER_MARK;
}

static void count_on(Mbarrier *barrier, int arrivals, int bytes) {
    barrier->pending -= arrivals;
    barrier->bytes += bytes;
    if (barrier->pending < 0 || abs(barrier->bytes) >= MBARRIER_LIMIT)
        fault("an mbarrier gets too many arrivals or bytes in one phase");
    if (!barrier->pending && !barrier->bytes) {
        barrier->parity ^= 1;
        barrier->pending = barrier->expected;
    }
    barrier->changed++;
}

void sim_mbarrier_arrive(u64 *word, int bytes) {
    count_on(mbarrier_at(running->warp->block, word), 1, bytes);
    if (random_below(2))
        let_others_run();
}

static void land_any_transfer(Block *block, Mbarrier *barrier) {
    Transfer *transfer = &barrier->transfers[random_below((unsigned)barrier->transfer_count)];
    const size_t bytes = (size_t)transfer->bytes;
    for (size_t i = 0; i < bytes; i++)
        if ((unsigned char)transfer->to[i] != POISON)
            fault("shared memory was written while a transfer to it was in flight");
    memcpy(transfer->to, transfer->from ? transfer->from : &transfer->value, bytes);
    memcpy(block->fenced + (transfer->to - block->shared), transfer->to, bytes);
    *transfer = barrier->transfers[--barrier->transfer_count];
    count_on(barrier, 0, -(int)bytes);
}

void sim_mbarrier_wait(u64 *word, int parity) {
    Block *block = running->warp->block;
    Mbarrier *barrier = mbarrier_at(block, word);
    if (parity != 0 && parity != 1)
        fault("%d is not a parity", parity);
    while (barrier->parity == parity) {
        if (barrier->transfer_count)
            land_any_transfer(block, barrier);
        else
            await_change(&barrier->changed, "mbarrier_wait");
    }
}

static void start_transfer(Block *block, const u64 *word, Transfer transfer) {
    Mbarrier *barrier = mbarrier_at(block, word);
    if (barrier->transfer_count == barrier->transfer_capacity) {
        barrier->transfer_capacity = 2 * barrier->transfer_capacity + 16;
        barrier->transfers = allocated(
            realloc(barrier->transfers, (size_t)barrier->transfer_capacity * sizeof transfer));
    }
    barrier->transfers[barrier->transfer_count++] = transfer;
    barrier->changed++;
    memset(transfer.to, POISON, (size_t)transfer.bytes);
}

void sim_bulk_load(void *shared, const void *global, int bytes, u64 *barrier) {
    if (bytes <= 0 || bytes % 16)
        fault("bulk_load cannot move %d bytes", bytes);
    check_shared(shared, bytes, 16, "bulk_load");
    check_global(global, bytes, 16, "bulk_load");
    start_transfer(running->warp->block, barrier, (Transfer){shared, global, .bytes = bytes});
}

void sim_send(int rank, float *shared, float value, u64 *barrier) {
    const Block *own = running->warp->block;
    check_shared(shared, sizeof value, sizeof value, "send_to_block");
    if (rank < 0 || rank >= grid.kernel->cluster || !own->cluster->blocks[rank]->running_threads)
        fault("the cluster has no running block %d", rank);
    Block *target = own->cluster->blocks[rank];
    char *to = target->shared + ((char *)shared - own->shared);
    start_transfer(target, (u64 *)(target->shared + ((char *)barrier - own->shared)),
                   (Transfer){to, NULL, value, sizeof value});
}

/* Plain writes are not traced to their threads, so one thread's fence covers those of all. */
void sim_fence_async(void) {
    const Block *block = running->warp->block;
    memcpy(block->fenced, block->shared, (size_t)grid.shared_bytes);
}
