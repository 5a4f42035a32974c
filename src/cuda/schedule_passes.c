/* Kernels of several passes, which keep their rows on chip: see kernels/passes.cu. */
#include "base/integers.h"
#include "cuda/schedule.h"

enum {
    BLOCK = 256,
    LARGEST_BLOCK = 1024,
    LARGEST_CLUSTER = 8,
    LINE = 32,              /* Elements of a 128-byte line. */
    REGISTER_VALUES = 32,   /* The most that a thread holds in registers. */
    SLICE_BYTES = 64 << 10, /* Leaves room for three blocks, which load and store in turn. */
    SLOW_SLICE = 32 << 10,  /* Elements that take one block longer than more launches would. */
};

typedef struct Passes {
    Frame frame;
    int held;
    int64_t groups, runs; /* As in schedule_teams.c. */
    bool sizes_vary;      /* If so, `runs` is the most of a whole class of lengths. */
    int64_t depth;
    int threads, team, cluster;
} Passes;

enum { ROW, COLUMN, SEGMENT, POSITION };

static bool runs_along(const Passes *p) {
    return p->frame.along == POSITION;
}

static int64_t extent_of(const Passes *p, const Kernel *kernel, int coordinate) {
    return axes_extent(p->frame.coordinate[coordinate].axes, &kernel->root->shape);
}

static int64_t batches(const Passes *p) {
    return ceil_div(p->runs, (int64_t)p->cluster * p->team * p->depth);
}

static int64_t blocks(const Passes *p) {
    return ceil_div(p->groups, p->threads / p->team) * p->cluster;
}

static int64_t slice_elements(const Passes *p) {
    return batches(p) * p->depth * p->threads * p->frame.lanes;
}

/* sizeof(Shared), at most. */
static int64_t shared_bytes(const Passes *p) {
    enum { PARTIAL_BYTES = 8, MOST_SWEEPS = 2 * MOST_PASSES, SLACK = 256 };
    const int64_t teams = p->threads / p->team;
    const int64_t totals = (int64_t)(runs_along(p) ? 1 : p->frame.lanes) * PARTIAL_BYTES * teams;
    const int64_t squads = p->team / squad_size(p->threads, p->team, runs_along(p));
    return (batches(p) > 1 ? 4 * slice_elements(p) * p->held : 0) +
           (squads > 1 ? 2 * squads * totals : 0) +
           (p->cluster > 1 ? totals * MOST_SWEEPS * p->cluster : 0) + SLACK;
}

/* Lanes go wherever the data is contiguous; on a tie, along the rows. */
static Frame choose_frame(const Emitter *probe) {
    const Kernel *kernel = probe->kernel;
    const Axes kept = axes_range(0, kernel->work->shape.rank);
    const Axes reduced = axes_range(kept.count, kernel->root->shape.rank);
    const Axes length = best_lane_axes(probe, NULL, true, reduced);
    const Axes columns = best_lane_axes(probe, NULL, true, kept);
    const LaneFit along = lane_fit(probe, NULL, length), across = lane_fit(probe, NULL, columns);
    if (!columns.count || along.cost <= across.cost)
        return (Frame){{{"row", kept},
                        {"column"},
                        {"segment", axes_without(reduced, length)},
                        {"position", length}},
                       POSITION,
                       along.width};
    return (Frame){{{"row", axes_without(kept, columns)},
                    {"column", columns},
                    {"segment"},
                    {"position", reduced}},
                   COLUMN,
                   across.width};
}

/* A team grows until a thread's share fits its registers. Past a block, the share moves to shared
 * memory, then the row spreads over a cluster, and only then do blocks grow and become fewer. */
static void size_passes(const Gpu *gpu, Passes *p) {
    const int lanes = p->frame.lanes;
    const int64_t neighbours =
        runs_along(p) ? 1
                      : min_of((p->sizes_vary ? size_class : power_of_two_at_least)(p->groups),
                               max_of(tuned(gpu, "pass_columns", LINE) / lanes, 1));
    const int64_t deepest = max_of(1, REGISTER_VALUES / (max_of(lanes, 2) * max_of(p->held, 1)));
    /* Across columns a team spans warps, so a short row is better in few threads. */
    const bool is_short = !runs_along(p) && p->runs <= 2 * deepest;
    const int usual_depth =
        tuned(gpu, "pass_depth", max_of(16 / max_of(lanes, 2), is_short ? deepest : 1));
    p->threads =
        (int)min_of(power_of_two_at_least(tuned(gpu, "pass_threads", BLOCK)), LARGEST_BLOCK);
    p->threads = (int)max_of(p->threads, WARP);
    p->cluster = 1;
    p->team =
        (int)min_of(power_of_two_at_least(ceil_div(p->runs, usual_depth)), p->threads / neighbours);
    if (runs_along(p)) /* A request should cover a sector. */
        p->team = (int)max_of(p->team, min_of(power_of_two_at_least(p->runs), 8 / lanes));
    p->depth = ceil_div(p->runs, p->team);
    if (p->depth <= max_of(deepest, usual_depth))
        return;

    const int64_t bytes = 4 * p->runs * neighbours * lanes * max_of(p->held, 1);
    const int64_t slice = tuned(gpu, "pass_slice", SLICE_BYTES);
    while (gpu->hopper && p->cluster < min_of(LARGEST_CLUSTER, p->team) &&
           (bytes > slice * p->cluster || (!p->sizes_vary && blocks(p) < gpu->multiprocessors)))
        p->cluster *= 2;
    const bool alone =
        p->held && 2 * bytes > (int64_t)gpu->shared_bytes * p->cluster; /* On its SM. */
    while (p->threads < LARGEST_BLOCK &&
           (alone || bytes * BLOCK > slice * p->cluster * p->threads)) {
        p->threads *= 2;
        p->team *= 2;
    }
    const int64_t share = ceil_div(p->runs, (int64_t)p->cluster * p->team);
    const int64_t depth = p->threads > BLOCK ? max_of(deepest / 2, 1) : deepest;
    p->depth = ceil_div(share, ceil_div(share, depth));
}

/* Emits the hooks, holding as many values as fit. */
static Passes start_passes(const Gpu *gpu, Schedule *schedule, const Kernel *kernel,
                           Emitter **emitter) {
    Passes p = {choose_frame(emitter_start(schedule, kernel))};
    const int outputs = runs_along(&p) ? 1 : p.frame.lanes;
    p.groups = extent_of(&p, kernel, ROW) * ceil_div(extent_of(&p, kernel, COLUMN), outputs);
    p.runs = extent_of(&p, kernel, SEGMENT) *
             ceil_div(extent_of(&p, kernel, POSITION), p.frame.lanes / outputs);
    p.sizes_vary = sizes_vary(schedule);
    if (p.sizes_vary) /* Past what registers hold, unused room would cost resident blocks. */
        p.runs = p.runs <= 4 * (int64_t)BLOCK ? size_class(max_of(p.runs, 16))
                                              : power_of_two_at_least(p.runs);
    for (int most = 2; most; most--) {
        *emitter = emitter_start(schedule, kernel);
        p.held = emit_sweep_hooks(*emitter, &p.frame, (Holding){most, .least_cost = 1});
        size_passes(gpu, &p);
        if (p.held < 2 || shared_bytes(&p) <= gpu->shared_bytes)
            break;
    }
    return p;
}

const char *cuda_objection(const void *context, Plan *plan, const Kernel *kernel) {
    const Gpu *gpu = context;
    if (kernel->passes.count == 1)
        return "a reduce has more loads in flight";
    Emitter *unused;
    const Passes p = start_passes(gpu, &(Schedule){plan}, kernel, &unused);
    if (shared_bytes(&p) > gpu->shared_bytes || 4 * slice_elements(&p) > gpu->shared_bytes)
        return "the rows are too long to stay on chip";
    if (2 * blocks(&p) < gpu->multiprocessors && slice_elements(&p) > SLOW_SLICE)
        return "the rows are too few to fill the GPU";
    return NULL;
}

void schedule_passes(const Gpu *gpu, Schedule *schedule, const Kernel *kernel) {
    static const char *const extents[] = {"ROWS", "COLUMNS", "SEGMENTS", "LENGTH"};
    Emitter *emitter;
    const Passes p = start_passes(gpu, schedule, kernel, &emitter);
    reserve_index(emitter, max_of(p.groups, p.runs) * p.frame.lanes);
    for (int i = 0; i < COUNT_OF(extents); i++)
        emit_size(emitter, extents[i], extent_of(&p, kernel, i));
    emit_constant(emitter, "ALONG", runs_along(&p));
    emit_constant(emitter, "LANES", p.frame.lanes);
    emit_constant(emitter, "TEAM", p.team);
    emit_constant(emitter, "DEPTH", p.depth);
    emit_constant(emitter, "BATCHES", batches(&p));
    /* A full share leaves too few of a third of the registers for a norm's weights. */
    const bool crowded =
        batches(&p) == 1 && p.depth * max_of(p.frame.lanes, 2) > REGISTER_VALUES / 2;
    emit_constant(emitter, "RESIDENT_BLOCKS",
                  tuned(gpu, "pass_resident", min_of(crowded ? 2 : 3, LARGEST_BLOCK / p.threads)));
    const char *variant = formatted(schedule->plan->arena, "passes %s, in %s%s",
                                    runs_along(&p) ? "along rows" : "across columns",
                                    batches(&p) > 1 ? "shared memory" : "registers",
                                    p.cluster > 1 ? " of a cluster" : "");
    finish_launch(gpu, emitter, variant, "passes.cu",
                  (Grid){blocks(&p), p.threads, shared_bytes(&p), p.cluster});
}
