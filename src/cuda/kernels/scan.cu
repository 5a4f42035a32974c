/* Scans [ROWS, COLUMNS] sequences of LENGTH in one pass, with a team per sequence.
 *
 * ALONG, lanes run over the length and there is one column; otherwise they run over the columns.
 * A team takes a chunk at a time: each member scans the elements that it loaded, and the team
 * scans the members' totals. Either one block walks through all the chunks, or, when sequences
 * are too few to fill the GPU, each chunk has a block, which looks back for what came before. */
#define NARROW_STATE
#include "cuda/kernels/team.cuh"

/* A member holds RUNS runs of RUN consecutive elements: ALONG one for each hook call, and
 * otherwise one for each column. */
constexpr int RUNS = ALONG ? DEPTH : LANES, RUN = ALONG ? LANES : DEPTH;
constexpr int SEQUENCES = ALONG ? 1 : LANES;
constexpr idx CHUNK = TEAM * RUN * (ALONG ? RUNS : 1), CHUNKS = pieces(LENGTH, CHUNK);
constexpr idx GROUPS_PER_ROW = pieces(COLUMNS, SEQUENCES), GROUPS = ROWS * GROUPS_PER_ROW;

#if LOOK_BACK
/* Chunks are the leaves of a tree with TEAM children to a node. The last chunk under a node posts
 * the node's total, and what precedes a chunk is the totals of its ancestors' earlier siblings.
 * So sums have one fixed order, and no chunk waits on a chain of others. It does wait on blocks of
 * lower index, which the hardware starts first. BOARD starts as zeros. */
constexpr int WORDS = sizeof(State) / 4;
constexpr u64 POSTED = 1ULL << 32;

union Posting {
    State state;
    u32 word[WORDS];
};

INLINE u64 *board_slot(const Args *args, idx node, idx group) {
    return (u64 *)BOARD + (ALONG ? (i64)group * NODES + node : (i64)node * GROUPS + group) *
                              SEQUENCES * WORDS;
}

INLINE void post_totals(u64 *slot, const State (&totals)[SEQUENCES]) {
    UNROLL
    for (int sequence = 0; sequence < SEQUENCES; sequence++) {
        const Posting posting = {totals[sequence]};
        UNROLL
        for (int i = 0; i < WORDS; i++)
            post(slot + sequence * WORDS + i, POSTED | posting.word[i]);
    }
}

INLINE void await_totals(const u64 *slot, State (&totals)[RUNS]) {
    for (u64 all = 0; !(all & POSTED);) {
        all = POSTED;
        UNROLL
        for (int sequence = 0; sequence < SEQUENCES; sequence++) {
            Posting posting;
            UNROLL
            for (int i = 0; i < WORDS; i++) {
                const u64 word = peek(slot + sequence * WORDS + i);
                all &= word;
                posting.word[i] = (u32)word;
            }
            totals[sequence] = posting.state;
        }
    }
}

/* Adds everything before `chunk` to `carry`, given the chunk's own totals. */
INLINE void look_back(const Args *args, Team<RUNS> &team, idx group, idx chunk,
                      State (&totals)[SEQUENCES], State (&carry)[SEQUENCES]) {
    bool completes_node = true;
    UNROLL
    for (idx level_start = 0, nodes = CHUNKS; nodes > 1;
         level_start += nodes, nodes = pieces(nodes, TEAM), chunk /= TEAM) {
        const int rank = chunk % TEAM;
        if (completes_node && team.member == 0 && group < GROUPS)
            post_totals(board_slot(args, level_start + chunk, group), totals);
        completes_node &= rank == TEAM - 1;

        State siblings[RUNS];
        UNROLL
        for (State &sibling : siblings)
            sibling = state_empty();
        if (team.member < rank && group < GROUPS)
            await_totals(board_slot(args, level_start + chunk - rank + team.member, group),
                         siblings);
        team.reduce(siblings);
        UNROLL
        for (int sequence = 0; sequence < SEQUENCES; sequence++) {
            carry[sequence] = state_merge(siblings[sequence], carry[sequence]);
            totals[sequence] = state_merge(siblings[sequence], totals[sequence]);
        }
    }
}
#endif

INLINE void scan_chunk(const Args *args, Team<RUNS> &team, idx group, idx chunk,
                       State (&carry)[SEQUENCES]) {
    const idx row = QUOTIENT(group, GROUPS_PER_ROW);
    const idx column = (group - row * GROUPS_PER_ROW) * SEQUENCES;
    const auto position = [&](int call) -> idx {
        return chunk * CHUNK + (ALONG ? (call * TEAM + team.member) * RUN : team.member * RUN + call);
    };
    const auto live = [&](int call) {
        return ALONG ? live_lanes<LENGTH, LANES>(position(call), group < GROUPS)
                     : live_lanes<COLUMNS, LANES>(column, group < GROUPS && position(call) < LENGTH);
    };

    /* Dead lanes come after all live ones, so what they hold reaches no result. */
    Element x[DEPTH][LANES];
    UNROLL
    for (int call = 0; call < DEPTH; call++)
        load(args, row, column, position(call), live(call), x[call]);
    const auto element = [&](int run, int i) -> Element & { return ALONG ? x[run][i] : x[i][run]; };

    State own[RUNS], before[RUNS], total[RUNS];
    UNROLL
    for (int run = 0; run < RUNS; run++) {
        own[run] = state_of(element(run, 0), 0);
        UNROLL
        for (int i = 1; i < RUN; i++) {
            own[run] = state_add(own[run], element(run, i), 0);
            element(run, i) = state_first(own[run]);
        }
    }
    team.scan(own, before, total);

    State chunk_total[SEQUENCES];
    UNROLL
    for (int run = 0; run < RUNS; run++) {
        State &so_far = chunk_total[ALONG ? 0 : run];
        const bool continues = ALONG && run > 0;
        before[run] = continues ? state_merge(so_far, before[run]) : before[run];
        so_far = continues ? state_merge(so_far, total[run]) : total[run];
    }
#if LOOK_BACK
    look_back(args, team, group, chunk, chunk_total, carry);
#endif

    UNROLL
    for (int run = 0; run < RUNS; run++) {
        const State earlier = state_merge(carry[ALONG ? 0 : run], before[run]);
        UNROLL
        for (int i = 0; i < RUN; i++)
            element(run, i) = state_first(state_add(earlier, element(run, i), 0));
    }
    UNROLL
    for (int call = 0; call < DEPTH; call++)
        store(args, row, column, position(call), live(call), x[call]);
    UNROLL
    for (int sequence = 0; sequence < SEQUENCES; sequence++)
        carry[sequence] = state_merge(carry[sequence], chunk_total[sequence]);
}

KERNEL(RESIDENT_BLOCKS) {
    const Args *args = &arguments;
    Team<RUNS> team;
    State carry[SEQUENCES];
    UNROLL
    for (State &state : carry)
        state = state_empty();
#if LOOK_BACK
    constexpr idx group_tiles = pieces(GROUPS, TEAMS);
    const idx chunk = ALONG ? block_index() % CHUNKS : block_index() / group_tiles;
    const idx group_tile = ALONG ? block_index() / CHUNKS : block_index() % group_tiles;
    scan_chunk(args, team, group_tile * TEAMS + team.index, chunk, carry);
#else
    NO_UNROLL
    for (idx chunk = 0; chunk < CHUNKS; chunk++)
        scan_chunk(args, team, (idx)block_index() * TEAMS + team.index, chunk, carry);
#endif
}
