/* A contraction runs as the first of these that suits it: Winograd's convolution, a thin product
 * that reads its large operand in place, a packed product, and a reduce. */
#include "cpu/schedule.h"

#include "plan/contraction.h"

enum {
    THIN_ROWS = 8,
    THIN_DEPTH = 32,
    THIN_A_FLOATS = 256 << 10,
    THIN_ROWS_OF_B = 8,
    NARROW_VECTORS = 4,
    NARROW_DEPTH = 4096,
    DEEPEST_BLOCK = 640,
    USUAL_DEPTH = 384,
    STREAMED_DEPTH = 64,
    STRIP_ROWS = 24,
    L1_BLOCK_FLOATS = 1536,
    MOST_TAPS = 128,
    SHORT_EPILOGUE_COST = 8,
};

/* How an operand's hook is addressed: see kernels/pack.h. */
typedef struct Reading {
    Node *node;
    bool along_k;
    Axes groups, taps;
    Runs runs;
} Reading;

/* A product whose axes have been put in order. Lanes run along n in the store. */
typedef struct Matmul {
    Axes batch, m_axes;
    Reading a, b;
    Runs c;
    int64_t batches, m, n, k;
} Matmul;

static Reading reading_of(const Scheduler *s, Node *node, Axes own, Axes k) {
    const Runs along_k = runs_in_order(s, node, k), along_own = runs_in_order(s, node, own);
    if (along_k.cost < along_own.cost)
        return (Reading){node, true, own, {0}, along_k};
    return (Reading){node, false, k, {0}, along_own};
}

static Matmul matmul_of(const Scheduler *s, Product product) {
    const Shape *shape = &product.a->shape;
    Matmul p = {.batch = product.batch,
                .m_axes = runs_axes(best_runs(s, product.a, false, product.m)),
                .c = best_runs(s, NULL, true, product.n),
                .batches = axes_extent(product.batch, shape),
                .m = axes_extent(product.m, shape),
                .n = axes_extent(product.n, shape),
                .k = axes_extent(product.k, shape)};
    const Axes k = runs_axes(best_runs(s, p.m > p.n ? product.a : product.b, false, product.k));
    p.a = reading_of(s, product.a, p.m_axes, k);
    p.b = reading_of(s, product.b, runs_axes(p.c), k);
    if (!p.b.along_k && k.count > 1 && p.k <= MOST_TAPS * shape->dim[k.axis[0]]) {
        p.b.groups = AXES(k.axis[0]);
        p.b.taps = axes_without(k, p.b.groups);
    }
    return p;
}

static void emit_operand(const Scheduler *s, const char *name, const Matmul *p, Reading reading,
                         bool repeats) {
    const Frame frame = {{{"batch", p->batch},
                          {"group", reading.groups},
                          {"tap", reading.taps},
                          {"run", reading.runs.outer},
                          {"at", reading.runs.inner}},
                         repeats ? 2 : 4, /* Such an operand has no taps. */
                         s->lanes,
                         reading.runs.length % s->lanes != 0};
    Node *node = reading.node;
    if (s->kernel->work->tf32)
        node = ir_unary(s->graph, OP_ROUND_TF32, node);
    emit_load_hook(s->emitter, name, node, &frame);
}

static void emit_matmul(const Scheduler *s, const Matmul *p, bool a_in_place) {
    CONSTANTS(s, {"BATCH", p->batches}, {"M", p->m}, {"N", p->n}, {"K", p->k},
              {"A_ALONG_K", p->a.along_k}, {"A_RUN", p->a.runs.length}, {"B_ALONG_K", p->b.along_k},
              {"B_RUN", p->b.runs.length}, {"B_TAPS", axes_extent(p->b.taps, &p->b.node->shape)},
              {"C_RUN", p->c.length});
    emit_condition_hook(s->emitter, s->lanes);
    emit_operand(s, "load_a", p, p->a, a_in_place);
    emit_operand(s, "load_b", p, p->b, false);
    const Frame frame = {
        {{"batch", p->batch}, {"row", p->m_axes}, {"run", p->c.outer}, {"at", p->c.inner}},
        3,
        s->lanes,
        p->c.length % s->lanes != 0};
    emit_store_hook(s->emitter, "store", &frame);
}

/* Prefetching windows would fetch each line many times over. */
static bool worth_prefetching(const Scheduler *s, const Matmul *p, Reading reading) {
    return comes_from_memory(s, reading.node) && !reading.taps.count &&
           (!reading.along_k || reading.runs.length == p->k);
}

static bool suits_thin(const Scheduler *s, const Matmul *p) {
    const bool b_is_regular = p->b.along_k ? p->b.runs.length == p->k
                                           : p->b.runs.length >= 2LL * s->lanes && !p->b.taps.count;
    return p->m <= THIN_ROWS && p->k >= THIN_DEPTH && p->m * p->k <= THIN_A_FLOATS &&
           p->n >= s->lanes && b_is_regular;
}

static void schedule_thin(Scheduler *s, const Matmul *p) {
    const int registers = s->target->isa->registers;
    /* Dot products keep the sums, a vector from each row of a, and one of b in registers. */
    const int64_t mr = p->b.along_k ? even_block(p->m, registers / 5, 1) : 1;
    const int64_t nr = mr * 8 + mr + 1 <= registers ? 8 : 4;
    const int64_t widest = p->b.along_k ? 4LL * s->lanes : 4096 / power_of_two_at_least(p->m);
    const int64_t nc = even_block(p->n, min_of(widest, ceil_div(p->batches * p->n, s->threads)),
                                  max_of(s->lanes, nr));
    CONSTANTS(s, {"MR", mr}, {"NR", nr}, {"KR", THIN_ROWS_OF_B}, {"NC", nc},
              {"PREFETCH", p->m > 1 && worth_prefetching(s, p, p->b)});
    add_scratch(s, 4 * (p->m + mr + s->lanes) * (p->k + nc + 4LL * s->lanes), s->threads);
    emit_matmul(s, p, false);
    add_launch(s, p->b.along_k ? "contract, thin, dot products" : "contract, thin, by rows",
               "contract_thin.c", p->c.length);
}

/* Whether c is one tile wide and a is a plain matrix, whose rows can then be read in place. */
static bool is_narrow(const Scheduler *s, const Matmul *p) {
    return p->n <= (int64_t)NARROW_VECTORS * s->lanes && p->a.along_k && p->a.runs.length == p->k &&
           p->m_axes.count == 1 && load_cost(s, p->a.node) == 1 && !s->kernel->work->tf32;
}

typedef struct Blocks {
    Tile tile;
    bool a_in_place;
    int64_t nr, kc, mc, nc, task_rows, row_multiple;
} Blocks;

static int64_t task_count(const Matmul *p, const Blocks *blocks) {
    return p->batches * ceil_div(p->m, blocks->task_rows) * ceil_div(p->n, blocks->nc);
}

static int64_t block_depth(const Scheduler *s, const Matmul *p, const Blocks *b) {
    const int64_t half_of_l2 = s->target->l2_bytes / 8;
    if (b->a_in_place)
        return even_block(p->k, min_of(NARROW_DEPTH, half_of_l2 / round_up(p->n, b->nr)), s->lanes);
    /* A b that is used little comes from memory fastest as a few long rows. */
    if (!p->b.along_k && p->m <= 64 && p->n >= 1024 && worth_prefetching(s, p, p->b))
        return even_block(p->k, STREAMED_DEPTH, s->lanes);
    return even_block(p->k, p->k <= DEEPEST_BLOCK ? DEEPEST_BLOCK : USUAL_DEPTH, s->lanes);
}

/* Cutting the longer side repeats the least packing. False if neither can be cut. */
static bool cut_tasks(const Matmul *p, Blocks *b) {
    const int64_t rows = even_block(p->m, b->task_rows - 1, b->row_multiple);
    const int64_t columns = even_block(p->n, b->nc - 1, b->nr);
    if (rows < b->task_rows && (b->task_rows > b->nc || columns == b->nc))
        b->task_rows = rows;
    else if (columns < b->nc)
        b->nc = columns;
    else
        return false;
    return true;
}

static Blocks blocks_of(const Scheduler *s, const Matmul *p) {
    const int64_t l2_floats = s->target->l2_bytes / 4;
    Blocks b = {.tile = best_tile(s, p->m, p->n, true), .a_in_place = is_narrow(s, p)};
    b.row_multiple = b.tile.rows;
    while (!p->a.along_k && b.row_multiple % s->lanes)
        b.row_multiple += b.tile.rows;
    b.nr = (int64_t)b.tile.vectors * s->lanes;
    b.kc = min_of(p->k, block_depth(s, p, &b));

    /* When all of a stays packed, b is used once, and is best used before it leaves L1. */
    const bool a_stays = !b.a_in_place && b.kc == p->k && p->m * p->k <= l2_floats / 3;
    b.nc = even_block(p->n, (a_stays ? L1_BLOCK_FLOATS : l2_floats / 2) / b.kc, b.nr);
    b.task_rows =
        even_block(p->m, a_stays ? p->m + b.row_multiple : 2 * l2_floats / b.nc, b.row_multiple);

    /* Many tasks balance by themselves; a few must divide among the threads. */
    while (task_count(p, &b) < tasks_wanted(s) && task_count(p, &b) % s->threads)
        if (!cut_tasks(p, &b))
            break;
    b.mc = a_stays ? b.task_rows : min_of(b.task_rows, round_up(STRIP_ROWS, b.row_multiple));
    return b;
}

static void schedule_packed(Scheduler *s, const Matmul *p) {
    const Blocks b = blocks_of(s, p);
    const int64_t strip_tiles = b.mc / b.tile.rows * (b.nc / b.nr);
    const int64_t task_tiles = b.task_rows / b.tile.rows * (b.nc / b.nr);
    const bool rows_align = p->c.length % LINE_FLOATS == 0;
    const bool b_is_kept = b.kc == p->k && b.task_rows < p->m;
    const bool prefetch_a = !b.a_in_place && worth_prefetching(s, p, p->a);
    const bool prefetch_b = !b_is_kept && worth_prefetching(s, p, p->b);
    CONSTANTS(
        s, {"MR", b.tile.rows}, {"NR_VECTORS", b.tile.vectors}, {"KC", b.kc}, {"MC", b.mc},
        {"NC", b.nc}, {"TASK_ROWS", b.task_rows}, {"A_IN_PLACE", b.a_in_place},
        {"PREFETCH_C", !rows_align && comes_from_memory(s, NULL)},
        {"TASKS_PER_CLAIM", tasks_per_claim(s, task_count(p, &b))},
        {"PREFETCH_A_LINES", prefetch_a ? ceil_div(p->a.along_k ? b.mc : b.kc, strip_tiles) : 0},
        {"PREFETCH_B_LINES", prefetch_b ? ceil_div(p->b.along_k ? b.nc : b.kc, task_tiles) : 0},
        {"SHORT_EPILOGUE", store_cost(s) <= SHORT_EPILOGUE_COST &&
                               p->c.cost <= 2 * lane_fit(s->emitter, NULL, (Axes){0}).cost});
    const int64_t a_floats = (b.a_in_place ? 1 : b.mc + s->lanes) * (b.kc + 3LL * s->lanes);
    const int64_t sums = p->k > b.kc ? b.task_rows * b.nc : b.tile.rows * b.nr;
    add_scratch(s, 4 * (a_floats + b.nc * (b.kc + 1) + sums + s->lanes), s->threads);
    emit_matmul(s, p, b.a_in_place);
    add_launch(s, b.a_in_place ? "contract, narrow" : "contract, packed", "contract_packed.c",
               rows_align ? p->c.length : 0);
}

static bool schedule_matmul(Scheduler *s) {
    const Product product = contraction_as_product(s->kernel->work);
    const Matmul straight = matmul_of(s, product);
    const Matmul turned = matmul_of(s, product_transposed(product));
    const Matmul *wide = straight.m <= straight.n ? &straight : &turned;
    const Matmul *tall = wide == &straight ? &turned : &straight;
    const Matmul *stored = straight.c.cost <= turned.c.cost ? &straight : &turned;
    /* A deep product can afford to scatter its results. */
    const bool deep = stored->k >= 256;
    if (suits_thin(s, wide) && (wide == stored || wide->m <= 4 || deep))
        schedule_thin(s, wide);
    else if (wide->m == 1 || wide->n * wide->m < s->lanes)
        return false; /* Nothing that is packed would be used twice. */
    else
        schedule_packed(s, deep && is_narrow(s, tall) ? tall : stored);
    return true;
}

void cpu_schedule_contract(Scheduler *s) {
    const Node *contraction = s->kernel->work;
    choose_threads(s, (double)node_elements(contraction->args[CONTRACT_A]) / s->lanes / 2 +
                          (double)node_elements(contraction) / s->lanes * store_cost(s));
    if (contraction->dtype == F32 && (cpu_schedule_winograd(s) || schedule_matmul(s)))
        return;
    Schedule *schedule = s->emitter->schedule;
    const Kernel products = kernel_as_reduce(schedule->plan, s->kernel);
    Scheduler general = scheduler_start(s->target, schedule, &products);
    cpu_schedule_reduce(&general);
}
