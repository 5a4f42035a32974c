/* Several sweeps over each of [ROWS, COLUMNS] rows of [SEGMENTS, LENGTH] elements, which stay on
 * chip from the first to the last. Teams and lanes are laid out as in reduce.cu.
 *
 * A thread takes the same BATCHES of DEPTH hook calls in every sweep. What it holds between sweeps
 * is in registers if there is one batch, and otherwise in shared memory that no other thread
 * touches. A row too long for one block is dealt over a cluster, whose blocks send each other their
 * totals. */
#include "cuda/kernels/squads.cuh"
#include "emit/kernels/sweeps.h"

constexpr int OUTPUTS = ALONG ? 1 : LANES; /* Rows of one thread. */
constexpr int RUN = ALONG ? LANES : 1;     /* Elements of one row in one hook call. */
constexpr int SLOTS = at_least(HELD, 1);
constexpr bool HELD_IN_SHARED = HELD > 0 && BATCHES > 1;

#define RUNS_PER_SEGMENT pieces(LENGTH, RUN)
#define RUNS (SEGMENTS * RUNS_PER_SEGMENT)
#define GROUPS_PER_ROW pieces(COLUMNS, OUTPUTS)
#define GROUPS (ROWS * GROUPS_PER_ROW)

typedef Vector<float, LANES> Lanes;

/* Alternating between two copies of the totals makes one barrier a sweep enough. */
struct Shared {
    alignas(16) Lanes held[HELD_IN_SHARED ? BATCHES * DEPTH * HELD * THREADS : 1];
    alignas(16) Partial of_squad[2][SQUADS > 1 ? SQUADS *TEAMS : 1][OUTPUTS];
#if CLUSTER > 1
    Partial of_block[SWEEPS][CLUSTER][TEAMS][OUTPUTS];
    u64 arrived[SWEEPS];
#endif
};

struct Worker {
    const Args *args;
    const int member = thread_index() / MEMBER_STRIDE % TEAM;
    const int team = ALONG ? thread_index() / TEAM : thread_index() % TEAMS;
    const int rank = block_index() % CLUSTER;
    const idx group = (idx)(block_index() / CLUSTER) * TEAMS + team;
    const idx row = QUOTIENT(group, GROUPS_PER_ROW);
    const idx column = (group - row * GROUPS_PER_ROW) * OUTPUTS;
    const lanes_t outputs_live = live_lanes<OUTPUTS>(column, COLUMNS, group < GROUPS);
    Shared &shared = shared_as<Shared>();
    Known known = {};
    float held[DEPTH][SLOTS * LANES] = {};

    template <int SLOT_BITS, bool TO_SHARED> INLINE void move_held(int batch) {
        UNROLL
        for (int i = 0; i < (HELD_IN_SHARED ? DEPTH * HELD : 0); i++) {
            if (!(SLOT_BITS >> i % SLOTS & 1))
                continue;
            Lanes &home = shared.held[(batch * DEPTH * HELD + i) * THREADS + thread_index()];
            float *values = &held[i / SLOTS][i % SLOTS * LANES];
            Lanes lanes = TO_SHARED ? Lanes{} : home;
            UNROLL
            for (int lane = 0; lane < LANES; lane++)
                (TO_SHARED ? lanes.element[lane] : values[lane]) =
                    TO_SHARED ? values[lane] : lanes.element[lane];
            if (TO_SHARED)
                home = lanes;
        }
    }

    template <int NUMBER, SweepKind KIND> INLINE void take_batch(int batch, Partial *totals) {
        UNROLL
        for (int depth = 0; depth < DEPTH; depth++) {
            const idx run = ((batch * CLUSTER + rank) * DEPTH + depth) * TEAM + member;
            const idx segment = SEGMENTS == 1 ? 0 : QUOTIENT(run, RUNS_PER_SEGMENT);
            const idx start = (run - segment * RUNS_PER_SEGMENT) * RUN;
            const bool all_runs_exist = RUNS == BATCHES * CLUSTER * TEAM * DEPTH;
            const bool exists = (all_runs_exist || run < RUNS) && outputs_live;
            const lanes_t live = !exists             ? 0
                                 : !ALONG            ? outputs_live
                                 : LENGTH % RUN == 0 ? (1U << RUN) - 1
                                                     : live_lanes<RUN>(start, LENGTH);
            float x[LANES] = {};
            call_sweep(NUMBER, args, row, column, segment, start, live, &known, held[depth], x);
            /* The totals of rows that do not exist are never used. */
            const bool all_count = all_runs_exist && LENGTH % RUN == 0;
            UNROLL
            for (int lane = 0; lane < LANES; lane++)
                totals[lane % OUTPUTS] = partial_add(args, KIND, totals[lane % OUTPUTS], x[lane],
                                                     all_count || live >> lane & 1);
        }
    }

    /* Every member merges in one order, or in mirror images of it, so all get the same bits. */
    template <int NUMBER, SweepKind KIND> INLINE void share_in_block(Partial *totals) {
        UNROLL
        for (int i = 0; i < OUTPUTS; i++) {
            UNROLL
            for (int gap = 1; gap < SQUAD; gap *= 2) {
                const int other = thread_index() % WARP ^ gap * MEMBER_STRIDE;
                const Partial theirs = {shuffle(totals[i].value, other),
                                        has_squares(KIND) ? shuffle(totals[i].squares, other) : 0};
                totals[i] = partial_merge(KIND, totals[i], theirs);
            }
        }
        if constexpr (SQUADS > 1) {
            auto &of_squad = shared.of_squad[NUMBER % 2];
            UNROLL
            for (int i = 0; i < OUTPUTS; i++)
                if (member % SQUAD == 0)
                    of_squad[member / SQUAD * TEAMS + team][i] = totals[i];
            sync_block();
            UNROLL
            for (int i = 0; i < OUTPUTS; i++) {
                totals[i] = of_squad[team][i];
                UNROLL
                for (int squad = 1; squad < SQUADS; squad++)
                    totals[i] = partial_merge(KIND, totals[i], of_squad[squad * TEAMS + team][i]);
            }
        }
    }

#if CLUSTER > 1
    template <int NUMBER, SweepKind KIND> INLINE void share_in_cluster(Partial *totals) {
        auto &of_block = shared.of_block[NUMBER];
        u64 *arrived = &shared.arrived[NUMBER];
        if (NUMBER == 0) { /* Late, so that no load waits for it. */
            if (thread_index() < SWEEPS)
                mbarrier_init(&shared.arrived[thread_index()], 1);
            sync_cluster();
        }
        UNROLL
        for (int i = 0; i < OUTPUTS; i++) {
            if (member < CLUSTER) {
                send_to_block(member, &of_block[rank][team][i].value, totals[i].value, arrived);
                send_to_block(member, &of_block[rank][team][i].squares, totals[i].squares, arrived);
            }
        }
        if (thread_index() == 0)
            mbarrier_arrive_expecting(arrived, sizeof of_block);
        mbarrier_wait(arrived, 0);
        UNROLL
        for (int i = 0; i < OUTPUTS; i++) {
            totals[i] = of_block[0][team][i];
            UNROLL
            for (int other = 1; other < CLUSTER; other++)
                totals[i] = partial_merge(KIND, totals[i], of_block[other][team][i]);
        }
    }
#endif

    template <int NUMBER, SweepKind KIND, int READS, int WRITES> INLINE void sweep() {
        Partial totals[OUTPUTS];
        UNROLL
        for (Partial &total : totals)
            total = partial_empty(KIND);
        NO_UNROLL
        for (int batch = 0; batch < BATCHES; batch++) {
            move_held<READS, false>(batch);
            take_batch<NUMBER, KIND>(batch, totals);
            move_held<WRITES, true>(batch);
        }
        if constexpr (KIND != SWEEP_STORE) {
            share_in_block<NUMBER, KIND>(totals);
#if CLUSTER > 1
            share_in_cluster<NUMBER, KIND>(totals);
#endif
            float first[LANES] = {}, second[LANES] = {};
            double variance[LANES] = {};
            UNROLL
            for (int i = 0; i < OUTPUTS; i++) {
                Focus focus = {known.centre[i], known.zoom[i], known.inverse_zoom[i]};
                const Results results = conclude(args, KIND, totals[i], &focus);
                known.centre[i] = focus.centre, known.zoom[i] = focus.zoom;
                known.inverse_zoom[i] = focus.inverse_zoom;
                first[i] = results.first, second[i] = results.second;
                variance[i] = results.variance;
            }
            call_finish(NUMBER, args, row, column, outputs_live, member == 0 && rank == 0, first,
                        second, variance, &known);
        }
    }
};

KERNEL(RESIDENT_BLOCKS) {
    Worker worker = {&arguments};
#define RUN_SWEEP(number, kind, reads, writes) worker.sweep<number, kind, reads, writes>();
    EACH_SWEEP(RUN_SWEEP)
}
