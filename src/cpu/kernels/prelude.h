/* The words of emit/kernels/README.md for a CPU, and what every template starts from. A template
 * defines `run`, which each thread of the team enters once. */
#ifndef BALUN_CPU_KERNELS_PRELUDE_H
#define BALUN_CPU_KERNELS_PRELUDE_H

#include "cpu/kernels/access.h"
#include "cpu/kernels/elementary.h"
#include "cpu/kernels/gather.h"
#include "cpu/kernels/integers.h"
#include "cpu/kernels/team.h"
#include "emit/kernels/operators.h"

#define HOOK INLINE
#define PACK(type, name) type name = {0}
#define EACH_LANE()
#define LANE(pack) pack
#define IS_LIVE(live) lanes_as_mask(live)
#define AT(value) (value)[lane]
#define ANY_OF(truth, live) (mask_as_lanes(truth) & (live))
#define RAISE_ALARM(p) __atomic_store_n(p, true, __ATOMIC_RELAXED)

#define EACH(type, expression)                                                                     \
    ({                                                                                             \
        type each = {0};                                                                           \
        for (int lane = 0; lane < LANES; lane++)                                                   \
            each[lane] = (expression);                                                             \
        each;                                                                                      \
    })

#define ONCE(type, expression)                                                                     \
    ({                                                                                             \
        const int lane = 0;                                                                        \
        SPLAT(type, expression);                                                                   \
    })

#define ARGUMENT(type, array)                                                                      \
    ({                                                                                             \
        type argument;                                                                             \
        __builtin_memcpy(&argument, array, sizeof argument);                                       \
        argument;                                                                                  \
    })

#define RETURN(type, array, value) __builtin_memcpy(array, &(value), sizeof(type))

/* A template's arrays hold every integer in 64 bits. */
#define NARROWED_ARGUMENT(type, array) __builtin_convertvector(ARGUMENT(vl, array), type)
#define RETURN_WIDENED(array, value)                                                               \
    __builtin_memcpy(array, (vl[]){CONVERT(value, i64)}, sizeof(vl))

INLINE vf v_rsqrt(vf a) {
    return 1 / v_sqrt(a);
}
INLINE vf v_from_mask(vb a) {
    return v_where(a, v_splat(1), v_splat(0));
}
INLINE vf v_round_f16(vf a) {
    return v_from_f16(v_to_f16(a));
}
INLINE vf v_round_bf16(vf a) {
    return (vf)bf16_bits(a);
}
INLINE vf v_round_tf32(vf a) {
    return v_where(a != a, a, (vf)(((vu)a + 0xfff + ((vu)a >> 13 & 1)) & 0xffffe000));
}

INLINE vb b_not(vb a) {
    return ~a;
}
INLINE vb b_where(vb condition, vb a, vb b) {
    return (vb)v_where(condition, (vf)a, (vf)b);
}

/* Whether a size is baked in, and not an argument. */
#define IS_FIXED(size) __builtin_constant_p(size)

/* From `first` up to but not including `end`. */
typedef struct Range {
    idx first, end;
} Range;

INLINE idx least(idx a, idx b) {
    return a < b ? a : b;
}
INLINE idx range_size(Range range) {
    return range.end - range.first;
}
INLINE idx blocks_in(idx extent, idx size) {
    return (extent + size - 1) / size;
}

/* The last block may be short. */
INLINE Range block_of(idx block, idx size, idx extent) {
    const idx end = (block + 1) * size;
    return (Range){block * size, extent % size ? least(end, extent) : end};
}

/* One of `parts` that are as equal as can be. */
INLINE Range part_of(idx part, idx parts, idx extent) {
    return (Range){extent * part / parts, extent * (part + 1) / parts};
}

/* A thread's fixed share, which keeps its data in its own cache from one kernel to the next. */
INLINE Range share_of(const Team *team, idx tasks) {
    return part_of(team->rank, team->size, tasks);
}

/* Some tasks from the share of the thread `turn` ranks on, which ends at `share_end`. */
typedef struct Claim {
    Range tasks;
    idx share_end;
    int turn;
} Claim;

/* A thread helps only a few others, since each look at a share is a cache miss. */
#define SHARES_VISITED 4

INLINE bool claim_next(Claim *claim, const Team *team, idx tasks, idx count) {
    for (; claim->turn < least(team->size, SHARES_VISITED); claim->turn++) {
        const int owner = (team->rank + claim->turn) % team->size;
        const Range share = part_of(owner, team->size, tasks);
        const idx first =
            share.first + __atomic_fetch_add(&team->claimed[owner].value, count, __ATOMIC_RELAXED);
        claim->tasks = (Range){first, least(first + count, share.end)};
        claim->share_end = share.end;
        if (first < share.end)
            return true;
    }
    return false;
}

/* Loops over the thread's own share of the tasks, `count` at a time, and then over what its
 * neighbours have left of theirs, so that a slow core delays no other. A kernel can do this once.
 * The body sees the Claim as `claim`. */
#define FOR_CLAIMED(task, team, total, count)                                                      \
    for (Claim claim = {.turn = 0}; claim_next(&claim, team, total, count);)                       \
        for (idx task = claim.tasks.first; (task) < claim.tasks.end; (task)++)

#define OWN_SCRATCH(team) ((void *)((char *)SCRATCH + (idx)(team)->rank * SCRATCH_BYTES))

/* Dead rows and columns are never stored, but stale subnormals in them would be slow. */
INLINE void clear(void *start, u64 bytes) {
    __builtin_memset(start, 0, bytes);
}

#define LINE_FLOATS 16 /* In a cache line. */

/* How many elements ahead a sequential read is prefetched. */
#define PREFETCH_DISTANCE 512

INLINE void wait_for(const Team *team) {
    if (team->size > 1)
        team->barrier();
}

INLINE void run(const Args *args, const Team *team);

void balun_kernel(const Args *args, const Team *team) {
    run(PLAIN(args), team);
    if (STREAMING)
        end_streaming();
}

#endif
