/* A team is the TEAM threads of a block that share one reduction or scan. Its members are
 * neighbours when the data runs along the reduced axis (ALONG), and interleave with those of the
 * other teams when it runs across it, so that a warp's accesses are contiguous either way. */
#ifndef BALUN_CUDA_KERNELS_TEAM_CUH
#define BALUN_CUDA_KERNELS_TEAM_CUH

#include "emit/kernels/reducers.h"

constexpr int TEAMS = THREADS / TEAM;
constexpr int MEMBER_STRIDE = ALONG ? 1 : TEAMS;
constexpr int SQUAD = at_least(1, at_most(WARP / MEMBER_STRIDE, TEAM)); /* Members in one warp. */
constexpr int SQUADS = TEAM / SQUAD;

/* Scans COUNT independent values across a team at once. The whole block makes each call. */
template <int COUNT> struct Team {
    const int member = thread_index() / MEMBER_STRIDE % TEAM;
    const int index = ALONG ? thread_index() / TEAM : thread_index() % TEAMS;
    int calls = 0;

    /* Alternating between two copies makes one barrier a call enough. */
    struct Shared {
        alignas(16) State totals[2][SQUADS][TEAMS][COUNT];
    };

    INLINE void scan(const State (&own)[COUNT], State (&before)[COUNT], State (&total)[COUNT]) {
        const int lane = thread_index() % WARP, rank = member % SQUAD;
        UNROLL
        for (int i = 0; i < COUNT; i++) {
            State through = own[i];
            UNROLL
            for (int gap = 1; gap < SQUAD; gap *= 2) {
                const State earlier = shuffle(through, lane - gap * MEMBER_STRIDE);
                through = rank >= gap ? state_merge(earlier, through) : through;
            }
            before[i] = state_empty();
            total[i] = through;
            if (SQUAD > 1) {
                const State earlier = shuffle(through, lane - MEMBER_STRIDE);
                before[i] = rank ? earlier : state_empty();
                total[i] = shuffle(through, lane + (SQUAD - 1 - rank) * MEMBER_STRIDE);
            }
        }
        if constexpr (SQUADS > 1)
            add_other_squads(before, total);
    }

    INLINE void reduce(State (&values)[COUNT]) {
        State before[COUNT];
        scan(values, before, values);
    }

    template <class Layout = Shared>
    INLINE void add_other_squads(State (&before)[COUNT], State (&total)[COUNT]) {
        auto &totals = shared_as<Layout>().totals[calls++ % 2];
        const int own_squad = member / SQUAD;
        UNROLL
        for (int i = 0; i < COUNT; i++)
            if (member % SQUAD == 0)
                totals[own_squad][index][i] = total[i];
        sync_block();
        UNROLL
        for (int i = 0; i < COUNT; i++) {
            State earlier = state_empty();
            total[i] = totals[0][index][i];
            UNROLL
            for (int squad = 1; squad < SQUADS; squad++) {
                earlier = squad == own_squad ? total[i] : earlier;
                total[i] = state_merge(total[i], totals[squad][index][i]);
            }
            before[i] = state_merge(earlier, before[i]);
        }
    }
};

#endif
