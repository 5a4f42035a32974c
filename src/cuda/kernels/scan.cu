/* Scans [ROWS, COLUMNS] sequences of LENGTH in one pass, with a team per sequence.
 *
 * ALONG, lanes run over the length and there is one column; otherwise they run over the columns.
 * A team takes a chunk at a time: each member scans the elements that it loaded, and the team
 * scans the members' totals. Either one block walks through all the chunks, or, when sequences
 * are too few to fill the GPU, each chunk has a block, which looks back for what came before. */
#define NARROW_STATE
#include "cuda/kernels/team.cuh"

/* A member holds RUNS runs of RUN consecutive elements: ALONG one for each hook call, and
 * otherwise one for each column. Each squad's part of a chunk is in one piece. */
constexpr int RUNS = ALONG ? DEPTH : LANES, RUN = ALONG ? LANES : DEPTH;
constexpr int SEQUENCES = ALONG ? 1 : LANES;
constexpr idx CHUNK = TEAM * RUN * (ALONG ? RUNS : 1);

#define CHUNKS pieces(LENGTH, CHUNK)
#define GROUPS_PER_ROW pieces(COLUMNS, SEQUENCES)
#define GROUPS (ROWS * GROUPS_PER_ROW)
#define GROUP_TILES pieces(GROUPS, TEAMS)

#if LOOK_BACK
/* Chunks are the leaves of a tree with RADIX children to a node. The last chunk under a node posts
 * the node's total, and what precedes a chunk is the totals of its ancestors' earlier siblings.
 * So sums have one fixed order, and no chunk waits on a chain of others. It does wait on blocks of
 * lower index, which the hardware starts first. BOARD starts as zeros. */
constexpr int RADIX = 1 << RADIX_BITS, WORDS = sizeof(State) / 4;
constexpr u64 POSTED = 1ULL << 32;

union Posting {
    State state;
    u32 word[WORDS];
};

/* The leaves have the first half of a group's NODES, the next level the next quarter, and so on. */
INLINE u64 *board_slot(const Args *args, int level, idx node, idx group) {
    node += NODES - (NODES >> level);
    return (u64 *)BOARD +
           (ALONG ? (i64)group * NODES + node : (i64)node * GROUPS + group) * SEQUENCES * WORDS;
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

INLINE void await_totals(const u64 *slot, State (&totals)[SEQUENCES]) {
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

/* The sum over the earlier siblings of a chunk's ancestors, up to `levels` high. Each level has
 * its own members where the team is large enough, so all the waiting happens at once. */
INLINE void gather(const Args *args, Team<SEQUENCES> &team, idx group, idx chunk, int levels,
                   State (&sum)[SEQUENCES]) {
    constexpr int crews = TEAM / RADIX;
    UNROLL
    for (int sequence = 0; sequence < SEQUENCES; sequence++)
        sum[sequence] = state_empty();
    UNROLL
    for (int first_level = 0; first_level < LEVELS; first_level += crews) {
        const int level = first_level + team.member / RADIX;
        const idx ancestor = chunk >> at_most(level, LEVELS - 1) * RADIX_BITS;
        const idx sibling = ancestor / RADIX * RADIX + team.member % RADIX;
        if (level >= levels || sibling >= ancestor || group >= GROUPS)
            continue;
        State totals[SEQUENCES];
        await_totals(board_slot(args, level, sibling, group), totals);
        UNROLL
        for (int sequence = 0; sequence < SEQUENCES; sequence++)
            sum[sequence] = state_merge(totals[sequence], sum[sequence]);
    }
    team.reduce(sum);
}

/* Posts a chunk's totals, and those of the nodes that it completes. Sets `carry` to the totals of
 * everything before it. */
INLINE void look_back(const Args *args, Team<SEQUENCES> &team, idx group, idx chunk,
                      const State (&own)[SEQUENCES], State (&carry)[SEQUENCES]) {
    NO_UNROLL
    for (int level = 0; level < LEVELS && (chunk + 1) % ((idx)1 << level * RADIX_BITS) == 0;
         level++) {
        if (level > 0)
            gather(args, team, group, chunk, level, carry);
        UNROLL
        for (int sequence = 0; sequence < SEQUENCES; sequence++)
            carry[sequence] = state_merge(carry[sequence], own[sequence]);
        if (team.member == 0 && group < GROUPS)
            post_totals(board_slot(args, level, chunk >> level * RADIX_BITS, group), carry);
    }
    gather(args, team, group, chunk, LEVELS, carry);
}
#endif

INLINE void scan_chunk(const Args *args, Team<SEQUENCES> &team, idx group, idx chunk,
                       State (&carry)[SEQUENCES]) {
    const idx row = QUOTIENT(group, GROUPS_PER_ROW);
    const idx column = (group - row * GROUPS_PER_ROW) * SEQUENCES;
    const auto position = [&](int call) -> idx {
        return chunk * CHUNK + (ALONG ? ((team.squad * DEPTH + call) * SQUAD + team.rank) * RUN
                                      : team.member * RUN + call);
    };
    const auto live = [&](int call) {
        return ALONG
                   ? live_lanes<LANES>(position(call), LENGTH, group < GROUPS)
                   : live_lanes<LANES>(column, COLUMNS, group < GROUPS && position(call) < LENGTH);
    };

    /* Dead lanes come after all live ones, so what they hold reaches no result. */
    Element x[DEPTH][LANES];
    UNROLL
    for (int call = 0; call < DEPTH; call++)
        load(args, row, column, position(call), live(call), x[call]);
    const auto element = [&](int run, int i) -> Element & { return ALONG ? x[run][i] : x[i][run]; };
    const auto add_to_run = [&](int run, State earlier) {
        UNROLL
        for (int i = 0; i < RUN; i++)
            element(run, i) = state_first(state_add(earlier, element(run, i), 0));
    };

    State total[SEQUENCES], before[SEQUENCES];
    UNROLL
    for (int run = 0; run < RUNS; run++) {
        State through = state_of(element(run, 0), 0);
        UNROLL
        for (int i = 1; i < RUN; i++) {
            through = state_add(through, element(run, i), 0);
            element(run, i) = state_first(through);
        }
        const State earlier = team.scan_squad(through);
        const bool continues = ALONG && run > 0;
        add_to_run(run, continues ? state_merge(total[0], earlier) : earlier);
        total[ALONG ? 0 : run] = continues ? state_merge(total[0], through) : through;
    }
    team.scan_squads(total, before);
#if LOOK_BACK
    look_back(args, team, group, chunk, total, carry);
#endif

    UNROLL
    for (int run = 0; run < RUNS; run++)
        add_to_run(run, state_merge(carry[ALONG ? 0 : run], before[ALONG ? 0 : run]));
    UNROLL
    for (int call = 0; call < DEPTH; call++)
        store(args, row, column, position(call), live(call), x[call]);
    UNROLL
    for (int sequence = 0; sequence < SEQUENCES; sequence++)
        carry[sequence] = state_merge(carry[sequence], total[sequence]);
}

KERNEL(RESIDENT_BLOCKS) {
    const Args *args = &arguments;
    Team<SEQUENCES> team;
    State carry[SEQUENCES];
    UNROLL
    for (int sequence = 0; sequence < SEQUENCES; sequence++)
        carry[sequence] = state_empty();
#if LOOK_BACK
    const idx chunk = ALONG ? block_index() % CHUNKS : block_index() / GROUP_TILES;
    const idx group_tile = ALONG ? block_index() / CHUNKS : block_index() % GROUP_TILES;
    scan_chunk(args, team, group_tile * TEAMS + team.index, chunk, carry);
#else
    NO_UNROLL
    for (idx chunk = 0; chunk < CHUNKS; chunk++)
        scan_chunk(args, team, (idx)block_index() * TEAMS + team.index, chunk, carry);
#endif
}
