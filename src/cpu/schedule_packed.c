/* Tiles, blocks and tasks for kernels/contract_packed.c. Depths here count its words. */
#include "cpu/matmul.h"

#include <math.h>

enum {
    USUAL_ROWS = 48, /* The usual tile is the best for these. */
    USUAL_VECTORS = 8,
    FEW_VECTORS = 6, /* Columns that may be worth a tile of their own shape. */
    SUMS_IN_FLIGHT_FOR_PAIRS = 12,
    USUAL_EDGE_ROWS = 2,
    FEW_KERNELS = 24,
    DEEPEST_BLOCK = 1024,
    DEEPEST_NARROW_BLOCK = 4096,
    DEEPEST_PACKED_A = 640,
    USUAL_PACKED_A = 384,
    STREAMED_DEPTH = 64,
    STREAMED_ROWS = 64,
    FEW_ROWS = 512,
    STRIP_ROWS = 24,
    LEAST_TASK_ROWS = 96,
    L1_BLOCK_FLOATS = 4096,
    SPLIT_DEPTH = 4096,
    FEW_OUTPUTS = 4096,    /* So few that splitting is worth a binary even where sizes vary. */
    EXACT_PRODUCTS = 4096, /* Up to so many, eager too keeps subnormal bfloat16 numbers. */
    CACHED_WORDS = 4096,   /* An operand this small is not worth fetching ahead. */
    STRETCH = LINE_FLOATS,
};

/* How the operands reach the microkernel. */
typedef struct Feeding {
    bool pairs, a_is_matrix, b_is_matrix, b_is_frozen;
    int64_t k;
} Feeding;

static const Node *beneath_views(const Plan *plan, const Node *node, bool through_zero_padding) {
    while (!plan_place(plan, node) &&
           (node->kind == NODE_RESHAPE ||
            (node->kind == NODE_VIEW &&
             (!node->padded || (through_zero_padding && node->value.real == 0)))))
        node = node->args[0];
    return node;
}

static bool widens_bf16(const Node *node) {
    return node->kind == NODE_MAP && node->op == OP_CAST && node->args[0]->dtype == BF16;
}

bool may_multiply_pairs(const Scheduler *s) {
    const Node *a = s->kernel->work->args[CONTRACT_A], *b = s->kernel->work->args[CONTRACT_B];
    const Plan *plan = s->emitter->schedule->plan;
    return s->target->isa->bf16_pairs &&
           (s->graph->sizes_vary || node_elements(a) > EXACT_PRODUCTS) &&
           widens_bf16(beneath_views(plan, a, true)) && widens_bf16(beneath_views(plan, b, true));
}

static bool splits_pairs(Reading reading) {
    return reading.along_k && reading.runs.outer.count && reading.runs.length % 2;
}

/* Whether it lies in memory as evenly spaced lines of words along k. */
static bool is_matrix(const Scheduler *s, const Matmul *p, Reading reading, bool pairs) {
    const Plan *plan = s->emitter->schedule->plan;
    const Node *source = beneath_views(plan, reading.node, false);
    if (pairs && (plan_place(plan, source) || !widens_bf16(source) || p->k % 2))
        return false;
    if (pairs)
        source = beneath_views(plan, source->args[0], false);
    if (!plan_place(plan, source) || !reading.along_k || reading.runs.outer.count ||
        s->kernel->work->tf32)
        return false;
    const LaneFit along_k = lane_fit(s->emitter, reading.node, reading.runs.inner);
    return along_k.regular && !along_k.backward &&
           along_k.cost == lane_fit(s->emitter, reading.node, (Axes){0}).cost &&
           lane_fit(s->emitter, reading.node, reading.groups).regular;
}

static Feeding feeding_of(const Scheduler *s, const Matmul *p) {
    const bool pairs = may_multiply_pairs(s) && !splits_pairs(p->a) && !splits_pairs(p->b);
    return (Feeding){pairs, is_matrix(s, p, p->a, pairs), is_matrix(s, p, p->b, pairs),
                     p->b.node->frozen && !p->a.node->frozen, ceil_div(p->k, 1 + pairs)};
}

/* For each vector. Packed, b lies across k and a along it. */
static double packing_cycles(const Scheduler *s, Reading reading, bool across_k) {
    return (reading.along_k == across_k ? 5 : 2) + (load_cost(s, reading.node) - 1) / 4.0;
}

double packed_cost(const Scheduler *s, const Matmul *p) {
    const double turning = 8; /* For each vector of c. */
    const Feeding f = feeding_of(s, p);
    const double m = (double)p->m, k = (double)f.k, vectors = (double)ceil_div(p->n, s->lanes);
    const double for_a = f.a_is_matrix ? 0 : packing_cycles(s, p->a, false);
    const double for_b = f.b_is_frozen ? 0 : packing_cycles(s, p->b, true);
    return m * k * fmax(vectors, 1.05) / 2 + for_a * m * k / s->lanes + for_b * k * vectors +
           (p->c_along_m ? turning : 0) * m * vectors;
}

typedef struct Blocks {
    Tile tile, edge;
    int64_t nr, kc, mc, nc, task_rows, row_multiple, parts;
    bool keeps_a;
} Blocks;

/* Edges have tiles of their own, so only a small c needs a tile that is cut to fit. */
static void choose_tiles(const Scheduler *s, const Matmul *p, const Feeding *f, Blocks *b) {
    const bool varies = s->graph->sizes_vary;
    const int64_t vectors = ceil_div(p->n, s->lanes);
    b->tile =
        best_tile(s, varies || f->b_is_frozen || p->m > STRIP_ROWS ? USUAL_ROWS : p->m,
                  varies || vectors > FEW_VECTORS ? (int64_t)USUAL_VECTORS * s->lanes : p->n, true);
    if (f->pairs && b->tile.vectors == 1)
        b->tile.rows = SUMS_IN_FLIGHT_FOR_PAIRS;
    /* An edge as tall as the tile tells the template that no rows are left over. */
    const int any_edge = (int)min_of(USUAL_EDGE_ROWS, max_of(b->tile.rows - 1, 1));
    b->edge = varies ? (Tile){any_edge, 1}
                     : (Tile){(int)((p->m - 1) % b->tile.rows) + 1,
                              (int)((vectors - 1) % b->tile.vectors) + 1};
    /* In a tall product the edge hardly counts, and a deep network's layers can share a binary. */
    if (p->m > (s->emitter->schedule->plan->kernels.count > FEW_KERNELS ? USUAL_ROWS : FEW_ROWS))
        b->edge.rows = any_edge;
    b->nr = (int64_t)b->tile.vectors * s->lanes;
    b->row_multiple = b->tile.rows;
    while ((!p->a.along_k || p->c_along_m) && b->row_multiple % s->lanes)
        b->row_multiple += b->tile.rows;
    b->mc = round_up(STRIP_ROWS, b->row_multiple);
}

static int64_t block_depth(const Scheduler *s, const Matmul *p, const Feeding *f, const Blocks *b) {
    const int64_t half_of_l2 = s->target->l2_bytes / 8;
    /* A b that is used little comes from memory fastest as a few long rows. */
    if (!p->b.along_k && !f->b_is_frozen && !p->b.taps.count && p->m <= STREAMED_ROWS &&
        p->n > 4 * b->nr)
        return STREAMED_DEPTH;
    if (!f->a_is_matrix && !b->keeps_a)
        return f->k <= DEEPEST_PACKED_A ? DEEPEST_PACKED_A : USUAL_PACKED_A;
    if (p->b.taps.count)
        return USUAL_PACKED_A;
    /* If a block can span all the columns, a is read only once. */
    if (p->n <= 4 * b->nr)
        return min_of(DEEPEST_NARROW_BLOCK, half_of_l2 / round_up(p->n, b->nr));
    /* A tall a comes from memory once for each block of columns, so those had better be wide. */
    const int64_t deepest = min_of(DEEPEST_BLOCK, half_of_l2 / (2 * b->nr));
    return p->m > FEW_ROWS && !b->keeps_a && f->k > deepest * 3 / 4 ? deepest / 2 : deepest;
}

static int64_t block_width(const Scheduler *s, const Matmul *p, const Feeding *f, const Blocks *b) {
    const int64_t l2_floats = s->target->l2_bytes / 4;
    const bool a_is_at_hand = b->keeps_a || (f->a_is_matrix && p->m <= FEW_ROWS && b->parts == 1);
    if (!a_is_at_hand)
        return l2_floats / 2 / b->kc;
    /* Then b is used briefly: best before it leaves L1, or else beside the block that follows. */
    if (b->kc == f->k && b->kc * b->nr <= L1_BLOCK_FLOATS)
        return L1_BLOCK_FLOATS / b->kc;
    return l2_floats / 16 / b->kc;
}

static int64_t task_count(const Matmul *p, const Blocks *b) {
    return p->batches * b->parts * ceil_div(p->m, b->task_rows) * ceil_div(p->n, b->nc);
}

/* Cutting the longer side repeats the least packing. False if neither can be cut. */
static bool cut_tasks(const Matmul *p, Blocks *b) {
    const int64_t rows = even_block(p->m, b->task_rows - 1, b->row_multiple);
    const int64_t columns = even_block(p->n, b->nc - 1, b->nr);
    if (rows < b->task_rows && (columns == b->nc || p->m > p->n))
        b->task_rows = rows;
    else if (columns < b->nc)
        b->nc = columns;
    else
        return false;
    return true;
}

/* With few outputs, threads that divided them would each read most of both operands. */
static bool worth_splitting(const Scheduler *s, const Matmul *p, const Feeding *f) {
    const int64_t most = s->graph->sizes_vary ? FEW_OUTPUTS : s->target->l2_bytes / 8;
    return s->threads > 1 && f->k >= SPLIT_DEPTH && f->k >= 8 * max_of(p->m, p->n) &&
           p->batches < s->threads && p->m * p->n <= most;
}

/* Either a is packed again for each wide block of columns, or b for each block of `rows`. */
static bool worth_keeping_a(const Scheduler *s, const Matmul *p, const Feeding *f, int64_t rows,
                            int64_t nr) {
    const int64_t columns = s->target->l2_bytes / 8 / min_of(f->k, USUAL_PACKED_A);
    if (f->a_is_matrix || p->n <= 4 * nr || rows < LEAST_TASK_ROWS)
        return false;
    if (p->m <= rows)
        return true;
    const double for_b = f->b_is_frozen ? 1 : packing_cycles(s, p->b, true);
    return p->n > columns &&
           packing_cycles(s, p->a, false) / (double)columns > for_b / (double)rows;
}

static Blocks blocks_of(const Scheduler *s, const Matmul *p, const Feeding *f) {
    const int64_t l2_floats = s->target->l2_bytes / 4;
    Blocks b = {.parts = worth_splitting(s, p, f) ? s->threads : 1};
    choose_tiles(s, p, f, &b);
    const int64_t kept_rows = min_of(FEW_ROWS, 2 * l2_floats / f->k);
    b.keeps_a = b.parts == 1 && worth_keeping_a(s, p, f, kept_rows, b.nr);
    b.kc = min_of(f->k, even_block(f->k, block_depth(s, p, f, &b), s->lanes));
    b.parts = min_of(b.parts, ceil_div(f->k, b.kc));
    b.nc = even_block(p->n, block_width(s, p, f, &b), b.nr);

    int64_t rows = max_of(FEW_ROWS, l2_floats / b.nc);
    if (b.keeps_a)
        rows = kept_rows;
    else if (b.kc == f->k && p->m > FEW_ROWS) /* Then b stays packed from task to task. */
        rows = min_of(rows, max_of(LEAST_TASK_ROWS, 16 * l2_floats / (b.nc * b.kc)));
    b.task_rows = even_block(p->m, rows + b.row_multiple - 1, b.row_multiple);

    /* Many tasks balance by themselves; a few must divide among the threads. */
    while (task_count(p, &b) < tasks_wanted(s) && task_count(p, &b) % s->threads)
        if (!cut_tasks(p, &b))
            break;
    return b;
}

static int64_t run_in_words(const Feeding *f, Reading reading) {
    return ceil_div(reading.runs.length, 1 + (f->pairs && reading.along_k));
}

/* What kernels/operands.h needs. A pair may have its halves in different windows. */
static void emit_b(const Scheduler *s, const Matmul *p, const Feeding *f) {
    Reading b = p->b;
    if (f->pairs || f->b_is_frozen)
        b.groups = axes_joined(b.groups, b.taps), b.taps = (Axes){0};
    CONSTANTS(s, {"PAIRS", f->pairs}, {"B_ALONG_K", b.along_k}, {"B_IS_MATRIX", f->b_is_matrix},
              {"LIGHT_HOOK", load_cost(s, b.node) <= 2},
              {"B_TAPS", axes_extent(b.taps, &b.node->shape)});
    SIZES(s, {"BATCH", p->batches}, {"N", p->n}, {"K", f->k}, {"DEPTH", p->k},
          {"B_RUN", run_in_words(f, b)});
    emit_operand(s, "load_b", p, b);
}

/* Returns the buffer, whose layout does not depend on m. */
static int pack_frozen_b(const Scheduler *s, const Matmul *p, const Feeding *f, int64_t nr) {
    const int64_t panel_floats = f->k * nr + s->lanes;
    const int buffer = plan_add_buffer(s->emitter->schedule->plan,
                                       4 * p->batches * ceil_div(p->n, nr) * panel_floats);
    Scheduler packing = preparation_start(s);
    choose_threads(&packing, (double)(p->batches * p->n * p->k) / s->lanes);
    CONSTANTS(&packing, {"PANEL_WIDTH", nr});
    SIZES(&packing, {"PANEL_FLOATS", panel_floats});
    emit_scratch(packing.emitter, "PANELS", buffer);
    emit_b(&packing, p, f);
    add_launch(&packing, "contract, packing weights", "contract_panels.c", 0);
    return buffer;
}

/* Vectors to fetch in each stretch, so that a block of `words` has come by the end of `tiles`. */
static int64_t fetches(const Scheduler *s, const Blocks *b, int64_t words, int64_t tiles) {
    return ceil_div(ceil_div(words, s->lanes), tiles * ceil_div(b->kc, STRETCH));
}

static void emit_fetches(const Scheduler *s, const Matmul *p, const Feeding *f, const Blocks *b) {
    const int64_t panels = b->nc / b->nr;
    const int64_t rows = b->kc == f->k && !b->keeps_a ? p->m : min_of(p->m, b->task_rows);
    /* Prefetching windows would fetch each line many times over. */
    const bool for_a =
        !f->a_is_matrix && p->k_axes.count == 1 && p->batches * p->m * f->k > CACHED_WORDS;
    const bool for_b = (f->b_is_frozen ? p->m >= b->tile.rows : p->k_axes.count == 1) &&
                       p->batches * p->n * f->k > CACHED_WORDS;
    ARGUMENTS(
        s, {"A_FETCHES", for_a ? fetches(s, b, b->mc * b->kc, b->mc / b->tile.rows * panels) : 0},
        {"B_FETCHES",
         for_b ? fetches(s, b, b->kc * b->nc, max_of(rows / b->tile.rows, 1) * panels) : 0});
}

/* Streamed stores need no fetching, unless the epilogue also reads something as large. */
static bool worth_prefetching_c(const Scheduler *s, const Matmul *p, int64_t run) {
    const int64_t elements = p->batches * p->m * p->n;
    return elements > s->target->l2_bytes / 16 &&
           (!streams(s, run) ||
            lane_fit(s->emitter, NULL, (Axes){0}).cost >= 3.0 * (double)elements);
}

/* Packing writes, and storing reads, up to a vector of rows or columns past the end. Strides are
 * not powers of two, whose rows would share a set of the cache. */
static void emit_memory(const Scheduler *s, const Matmul *p, const Feeding *f, const Blocks *b) {
    const int64_t lanes = s->lanes;
    const int64_t a_stride = round_up(b->keeps_a ? f->k : b->kc, 2 * lanes) + 3 * lanes;
    const int64_t a_floats =
        f->a_is_matrix ? 0 : ((b->keeps_a ? b->task_rows : b->mc) + lanes) * a_stride;
    const int64_t panel_floats = (f->b_is_frozen ? f->k : b->kc) * b->nr + lanes;
    const int64_t b_floats = f->b_is_frozen ? 0 : b->nc / b->nr * panel_floats;
    const bool split = b->parts > 1, keeps_sums = split || p->c_along_m || f->k > b->kc;
    const int64_t sums_stride =
        keeps_sums ? (split ? round_up(p->n, b->nr) : b->nc) + lanes : b->nr;
    const int64_t sums_rows = split ? p->m : f->k > b->kc ? b->task_rows : b->mc;
    const int64_t sums_floats = (sums_rows + 2 * lanes) * sums_stride;
    ARGUMENTS(s, {"A_STRIDE", a_stride}, {"PANEL_FLOATS", panel_floats}, {"B_START", a_floats},
              {"SUMS_START", a_floats + b_floats}, {"SUMS_STRIDE", sums_stride},
              {"KEEPS_SUMS", keeps_sums}, {"PART_FLOATS", split ? sums_floats : 0});
    add_sized_scratch(s, 4 * (a_floats + b_floats + (split ? lanes : sums_floats)), s->threads);
    if (split)
        emit_scratch(
            s->emitter, "PART_SUMS",
            plan_add_buffer(s->emitter->schedule->plan, 4 * p->batches * b->parts * sums_floats));
}

void cpu_schedule_packed(Scheduler *s, const Matmul *p) {
    const Feeding f = feeding_of(s, p);
    const Blocks b = blocks_of(s, p, &f);
    if (f.b_is_frozen)
        emit_prepared(s->emitter, "PANELS", pack_frozen_b(s, p, &f, b.nr));
    const int64_t run = p->c_along_m || p->c.length % LINE_FLOATS ? 0 : p->c.length;
    CONSTANTS(s, {"MR", b.tile.rows}, {"NR_VECTORS", b.tile.vectors}, {"EDGE_ROWS", b.edge.rows},
              {"EDGE_VECTORS", b.edge.vectors}, {"MC", b.mc}, {"A_ALONG_K", p->a.along_k},
              {"A_IS_MATRIX", f.a_is_matrix}, {"B_IS_FROZEN", f.b_is_frozen},
              {"C_ALONG_M", p->c_along_m}, {"SPLIT", b.parts > 1});
    SIZES(s, {"A_RUN", run_in_words(&f, p->a)}, {"C_RUN", p->c.length});
    ARGUMENTS(s, {"M", p->m}, {"KC", b.kc}, {"NC", b.nc}, {"TASK_ROWS", b.task_rows},
              {"PARTS", b.parts}, {"KEEPS_A", b.keeps_a}, {"TASKS", task_count(p, &b)},
              {"TASKS_PER_CLAIM", tasks_per_claim(s, task_count(p, &b))},
              {"PREFETCH_C", worth_prefetching_c(s, p, run)});
    emit_fetches(s, p, &f, &b);
    emit_memory(s, p, &f, &b);
    emit_b(s, p, &f);
    emit_hooks_but_b(s, p);
    const char *variant =
        formatted(s->graph->arena, "contract, packed%s%s%s", f.pairs ? ", bfloat16 pairs" : "",
                  p->c_along_m ? ", turned" : "", b.parts > 1 ? ", split" : "");
    add_launch(s, variant, "contract_packed.c", run);
}
