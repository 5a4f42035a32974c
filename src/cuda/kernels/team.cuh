/* Reductions and scans across the members of a team. */
#ifndef BALUN_CUDA_KERNELS_TEAM_CUH
#define BALUN_CUDA_KERNELS_TEAM_CUH

#include "cuda/kernels/squads.cuh"
#include "emit/kernels/reducers.h"

/* Scans COUNT independent values across a team at once. The whole block makes each call. */
template <int COUNT> struct Team {
    const int member = thread_index() / MEMBER_STRIDE % TEAM;
    const int index = ALONG ? thread_index() / TEAM : thread_index() % TEAMS;
    const int squad = member / SQUAD, rank = member % SQUAD;
    int calls = 0;

    /* Alternating between two copies makes one barrier a call enough. */
    struct Shared {
        alignas(16) State totals[2][SQUADS][TEAMS][COUNT];
    };

    /* Returns what the squad's earlier members hold, and makes `value` what all of them do. */
    INLINE State scan_squad(State &value) const {
        if (SQUAD == 1)
            return state_empty();
        const int lane = thread_index() % WARP;
        UNROLL
        for (int gap = 1; gap < SQUAD; gap *= 2) {
            const State earlier = shuffle(value, lane - gap * MEMBER_STRIDE);
            value = rank >= gap ? state_merge(earlier, value) : value;
        }
        const State earlier = shuffle(value, lane - MEMBER_STRIDE);
        value = shuffle(value, lane + (SQUAD - 1 - rank) * MEMBER_STRIDE);
        return rank ? earlier : state_empty();
    }

    /* From each squad's totals to the team's, and to what the squads before this one hold. */
    template <class Layout = Shared>
    INLINE void scan_squads(State (&total)[COUNT], State (&before)[COUNT]) {
        UNROLL
        for (int i = 0; i < COUNT; i++)
            before[i] = state_empty();
        if constexpr (SQUADS > 1) {
            auto &totals = shared_as<Layout>().totals[calls++ % 2];
            UNROLL
            for (int i = 0; i < COUNT; i++)
                if (rank == 0)
                    totals[squad][index][i] = total[i];
            sync_block();
            UNROLL
            for (int i = 0; i < COUNT; i++) {
                total[i] = totals[0][index][i];
                UNROLL
                for (int other = 1; other < SQUADS; other++) {
                    before[i] = other == squad ? total[i] : before[i];
                    total[i] = state_merge(total[i], totals[other][index][i]);
                }
            }
        }
    }

    INLINE void reduce(State (&values)[COUNT]) {
        State before[COUNT];
        UNROLL
        for (int i = 0; i < COUNT; i++)
            scan_squad(values[i]);
        scan_squads(values, before);
    }
};

#endif
