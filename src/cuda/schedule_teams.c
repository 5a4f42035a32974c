/* Reductions and scans, which share out their work to teams: see kernels/team.cuh. */
#include "base/integers.h"
#include "cuda/schedule.h"

enum {
    BLOCK = 256,
    LINE = 32,          /* Elements of a 128-byte line. */
    BLOCKS_TO_FILL = 8, /* For each multiprocessor. */
};

/* Outputs (or sequences) are rows x columns, and each has segments x length elements. */
typedef struct Teams {
    Axes rows, columns, segments, length;
    bool along; /* Whether lanes run over the length rather than the columns. */
    int lanes, team, depth;
    int64_t groups; /* Outputs, with the lanes of one thread counted as one. */
    int64_t runs;   /* Hook calls for each group. */
    bool sizes_vary;
} Teams;

static int64_t group_tiles(const Teams *teams) {
    return ceil_div(teams->groups, BLOCK / teams->team);
}

static int power_of_two_within(int64_t wanted, int64_t least, int64_t most) {
    return (int)max_of(least, min_of(power_of_two_at_least(wanted), most));
}

static void count_work(const Schedule *schedule, Teams *teams, const Shape *shape) {
    teams->sizes_vary = sizes_vary(schedule);
    teams->groups = axes_extent(teams->rows, shape) *
                    ceil_div(axes_extent(teams->columns, shape), teams->along ? 1 : teams->lanes);
    teams->runs = axes_extent(teams->segments, shape) *
                  ceil_div(axes_extent(teams->length, shape), teams->along ? teams->lanes : 1);
}

/* A thread makes `usual_depth` hook calls at a time, if there are enough. Across the data, a team
 * grows only as far as is needed to fill the GPU, and leaves neighbouring teams enough columns to
 * cover `stretch` elements. */
static void size_teams(const Gpu *gpu, Teams *teams, int usual_depth, int stretch) {
    const int depth = tuned(gpu, "team_depth", usual_depth);
    const int64_t useful = ceil_div(teams->runs, depth);
    int team = power_of_two_within(useful, min_of(teams->runs, 2), BLOCK);
    if (teams->sizes_vary)
        team = (int)size_class(max_of(team, 2));
    if (!teams->along) {
        const int64_t filling =
            ceil_div((int64_t)BLOCKS_TO_FILL * gpu->multiprocessors * BLOCK, teams->groups);
        const int neighbours = power_of_two_within(teams->groups, 1, stretch / teams->lanes);
        team = power_of_two_within(min_of(useful, filling), 1, BLOCK / neighbours);
        if (teams->sizes_vary && team > 1)
            team = BLOCK / (int)min_of(size_class(neighbours), stretch / teams->lanes);
    }
    teams->team = power_of_two_within(tuned(gpu, "team", team), 1, BLOCK);
    teams->depth =
        teams->sizes_vary ? depth : (int)min_of(depth, ceil_div(teams->runs, teams->team));
}

static Emitter *start_teams(Schedule *schedule, const Kernel *kernel, const Teams *teams) {
    const Shape *shape = &kernel->work->args[0]->shape;
    Emitter *emitter = emitter_start(schedule, kernel);
    reserve_index(emitter, max_of(teams->groups, teams->runs) * teams->lanes);
    reserve_index(emitter, node_elements(kernel->work->args[0]) / node_elements(kernel->work));
    emit_reducer(emitter, kernel->work);
    emit_size(emitter, "ROWS", axes_extent(teams->rows, shape));
    emit_size(emitter, "COLUMNS", axes_extent(teams->columns, shape));
    emit_size(emitter, "SEGMENTS", axes_extent(teams->segments, shape));
    emit_size(emitter, "LENGTH", axes_extent(teams->length, shape));
    emit_constant(emitter, "ALONG", teams->along);
    emit_constant(emitter, "LANES", teams->lanes);
    emit_constant(emitter, "TEAM", teams->team);
    emit_constant(emitter, "DEPTH", teams->depth);
    return emitter;
}

/* Room for Team::Shared, where each thread scans `bytes` at a time. */
static int64_t team_shared_bytes(const Teams *teams, int64_t bytes) {
    const int64_t squad = squad_size(BLOCK, teams->team, teams->along);
    return squad == teams->team ? 0 : round_up(2 * (BLOCK / squad) * bytes, 16);
}

/* sizeof(State), at most. */
static int64_t state_bytes(const Node *reduce) {
    return reduce->reducer == REDUCE_MOMENTS ? 32 : 8 * reducer_results(reduce->reducer);
}

static void launch_reduce(const Gpu *gpu, Schedule *schedule, const Kernel *kernel,
                          const Teams *teams, int64_t splits, int partials, bool gathering) {
    Emitter *emitter = start_teams(schedule, kernel, teams);
    const int outputs = teams->along ? 1 : teams->lanes;
    emit_argument(emitter, "SPLITS", splits);
    emit_constant(emitter, "GATHERING", gathering);
    emit_partials(emitter, partials);
    emit_condition_hook(emitter, 1);
    if (!gathering)
        emit_load_hook(emitter, "load", kernel->work->args[0],
                       &(Frame){{{"row", teams->rows},
                                 {"column", teams->columns},
                                 {"segment", teams->segments},
                                 {"position", teams->length}},
                                .along = teams->along ? 3 : 1,
                                .lanes = teams->lanes});
    emit_store_hook(
        emitter, "store",
        &(Frame){{{"row", teams->rows}, {"column", teams->columns}}, .along = 1, .lanes = outputs});
    int64_t blocks = group_tiles(teams) * (gathering ? 1 : splits);
    if (kernel->condition)
        blocks = min_of(blocks, 4 * (int64_t)gpu->multiprocessors);
    const char *variant = gathering      ? "reduce, gathering partial results"
                          : teams->along ? "reduce along rows"
                                         : "reduce across columns";
    finish_launch(
        gpu, emitter, variant, "reduce.cu",
        (Grid){blocks, BLOCK, team_shared_bytes(teams, outputs * state_bytes(kernel->work))});
}

/* Lanes go wherever the data is contiguous; on a tie, along what is reduced. */
static bool runs_along(const Emitter *probe, Node *x, bool and_store, Axes length, Axes columns) {
    if (!columns.count)
        return true;
    double along = lane_fit(probe, x, length).cost, across = lane_fit(probe, x, columns).cost;
    if (and_store) {
        along += lane_fit(probe, NULL, length).cost;
        across += lane_fit(probe, NULL, columns).cost;
    }
    return along <= across;
}

void schedule_reduce(const Gpu *gpu, Schedule *schedule, const Kernel *kernel) {
    const Emitter *probe = emitter_start(schedule, kernel);
    const Node *reduce = kernel->work;
    Node *x = reduce->args[0];
    const Axes kept = axes_range(0, reduce->shape.rank);
    const Axes reduced = axes_range(reduce->shape.rank, x->shape.rank);
    /* Positions count in row-major order, so a search for one keeps its axes as they are. */
    const bool in_order = reducer_finds_position(reduce->reducer);
    const Axes length = in_order ? reduced : best_lane_axes(probe, x, false, reduced);
    const Axes columns = best_lane_axes(probe, x, false, kept);

    Teams teams = {.rows = axes_without(kept, columns), .columns = columns, .length = reduced};
    if (runs_along(probe, x, false, length, columns))
        teams = (Teams){.rows = kept,
                        .segments = axes_without(reduced, length),
                        .length = length,
                        .along = true};
    const LaneFit fit = lane_fit(probe, x, teams.along ? length : columns);
    teams.lanes = fit.width;
    count_work(schedule, &teams, &x->shape);
    /* A prologue that pools has many loads in flight for each hook call. */
    const bool pools = fit.cost >= 32 * (double)node_elements(x);
    size_teams(gpu, &teams, (pools ? 4 : 16) / (int)max_of(teams.lanes, 2), LINE);

    /* Many more blocks than fit at once, so that the last of them leave little idle. */
    const int64_t batches = ceil_div(teams.runs, (int64_t)teams.team * teams.depth);
    const int64_t wanted = (int64_t)tuned(gpu, "reduce_blocks",
                                          teams.along                         ? 32
                                          : reduce->reducer == REDUCE_MOMENTS ? 3
                                                                              : 8) *
                           gpu->multiprocessors;
    int64_t splits = max_of(1, min_of(wanted / group_tiles(&teams), batches / 4));
    splits = ceil_div(batches, ceil_div(batches, splits));
    const int partials =
        add_partials(schedule, splits, node_elements(reduce) * state_bytes(reduce));
    launch_reduce(gpu, schedule, kernel, &teams, splits, partials, false);
    if (splits == 1)
        return;
    const Teams gatherers = {
        .rows = axes_joined(teams.rows, teams.columns),
        .along = true,
        .lanes = 1,
        .depth = 1,
        .groups = node_elements(reduce),
        .team = sizes_vary(schedule) ? WARP : power_of_two_within(splits / 2, 1, BLOCK)};
    launch_reduce(gpu, schedule, kernel, &gatherers, splits, partials, true);
}

/* A zeroed buffer for the chunks' totals, at every level of the tree that scan.cu describes. */
static void emit_board(const Gpu *gpu, Emitter *emitter, const Teams *teams, int64_t chunks) {
    const int radix_bits = __builtin_ctz((unsigned)min_of(teams->team, WARP));
    const int64_t nodes = 2 * power_of_two_at_least(chunks);
    emit_constant(emitter, "RADIX_BITS", radix_bits);
    emit_argument(emitter, "LEVELS", ceil_div(__builtin_ctzll((uint64_t)nodes) - 1, radix_bits));
    const int64_t words = nodes * teams->groups * (teams->along ? 1 : teams->lanes) *
                          (dtype_size(emitter->kernel->work->dtype) == 8 ? 2 : 1);
    const int board = plan_add_buffer(emitter->schedule->plan, 8 * words);
    Emitter *clear = emitter_start(emitter->schedule, emitter->kernel);
    reserve_index(clear, words);
    emit_size(clear, "WORDS", words);
    emit_scratch(clear, "CLEARED", board);
    finish_launch(gpu, clear, "clear", "clear.cu", (Grid){ceil_div(words, BLOCK), BLOCK});
    emit_argument(emitter, "NODES", nodes);
    emit_scratch(emitter, "BOARD", board);
}

void schedule_scan(const Gpu *gpu, Schedule *schedule, const Kernel *kernel) {
    const Emitter *probe = emitter_start(schedule, kernel);
    Node *x = kernel->work->args[0];
    const Axes length = AXES(kernel->work->axis);
    const Axes others = axes_without(axes_range(0, x->shape.rank), length);
    const Axes columns = best_lane_axes(probe, x, true, others);

    Teams teams = {.rows = axes_without(others, columns), .columns = columns, .length = length};
    if (runs_along(probe, x, true, length, columns))
        teams = (Teams){.rows = others, .length = length, .along = true};
    const Axes along = teams.along ? length : columns;
    teams.lanes = (int)min_of(lane_fit(probe, x, along).width, lane_fit(probe, NULL, along).width);
    count_work(schedule, &teams, &x->shape);
    const bool wide = dtype_size(x->dtype) == 8, is_long = teams.runs >= 16 * (int64_t)BLOCK;
    const int64_t enough = (int64_t)tuned(gpu, "scan_blocks", 4) * gpu->multiprocessors;
    /* Where rows lie pages apart, two lines of each were 5% faster on an H100 than one. */
    const int stretch =
        !teams.sizes_vary && axes_extent(teams.columns, &x->shape) >= 4096 ? 2 * LINE : LINE;
    size_teams(gpu, &teams, teams.along && teams.lanes == 4 && !is_long ? 4 : 8, stretch);
    /* Looking back takes microseconds, during which much else must be in flight. */
    if (group_tiles(&teams) < enough && is_long && !wide)
        size_teams(gpu, &teams, teams.along ? 40 : 14, stretch);

    const int64_t chunks = ceil_div(teams.runs, (int64_t)teams.team * teams.depth);
    const bool look_back = chunks > 2 && teams.team > 1 && group_tiles(&teams) < enough;
    Emitter *emitter = start_teams(schedule, kernel, &teams);
    emit_constant(emitter, "LOOK_BACK", look_back);
    emit_constant(emitter, "RESIDENT_BLOCKS",
                  tuned(gpu, "scan_resident",
                        wide || teams.depth > 16          ? 1
                        : teams.along && teams.depth <= 8 ? 3
                                                          : 2));
    if (look_back)
        emit_board(gpu, emitter, &teams, chunks);
    const Frame frame = {{{"row", teams.rows}, {"column", teams.columns}, {"position", length}},
                         .along = teams.along ? 2 : 1,
                         .lanes = teams.lanes};
    emit_load_hook(emitter, "load", x, &frame);
    emit_store_hook(emitter, "store", &frame);
    const char *variant =
        formatted(schedule->plan->arena, "scan %s%s", teams.along ? "along rows" : "across columns",
                  look_back ? ", looking back" : "");
    const int64_t bytes = (int64_t)(teams.along ? 1 : teams.lanes) * (wide ? 8 : 4);
    finish_launch(gpu, emitter, variant, "scan.cu",
                  (Grid){group_tiles(&teams) * (look_back ? chunks : 1), BLOCK,
                         team_shared_bytes(&teams, bytes)});
}
