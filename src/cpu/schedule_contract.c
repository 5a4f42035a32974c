/* A contraction runs as the first of these that suits it: Winograd's convolution, a direct one, a
 * thin product that reads its large operand in place, a packed product, and a reduce. */
#include "cpu/matmul.h"

enum {
    THIN_ROWS = 8,
    THIN_DEPTH = 32,
    THIN_A_FLOATS = 256 << 10,
    THIN_COLUMNS = 4,
};

static bool suits_thin(const Scheduler *s, const Matmul *p) {
    const bool b_is_regular = p->b.along_k ? p->b.runs.length == p->k
                                           : p->b.runs.length >= 2LL * s->lanes && !p->b.taps.count;
    /* This template multiplies floats, so pairs overtake it sooner. */
    const bool pairs = may_multiply_pairs(s) && p->b.along_k && !s->graph->sizes_vary;
    const int64_t most = pairs ? THIN_ROWS / 2 : THIN_ROWS;
    return p->m <= most && p->k >= THIN_DEPTH && p->m * p->k <= THIN_A_FLOATS && p->n >= s->lanes &&
           b_is_regular;
}

static void schedule_thin(Scheduler *s, const Matmul *p) {
    const int registers = s->target->isa->registers;
    const int64_t rows = s->graph->sizes_vary && p->m > 1 ? THIN_ROWS : p->m, lanes = s->lanes;
    /* Dot products keep the sums, a vector from each row of a, and one of b in registers. */
    const int64_t mr = p->b.along_k ? even_block(rows, registers / 5, 1) : 1;
    /* The hardware keeps up by itself only with plain rows that are used once. */
    const bool prefetches = p->b.along_k || p->m > 1 || load_cost(s, p->b.node) > 1;
    const int64_t widest = p->b.along_k ? 4 * lanes : 4096 / power_of_two_at_least(p->m);
    const int64_t nc = even_block(
        p->n, min_of(widest, ceil_div(p->batches * p->n, s->threads) + lanes - 1), lanes);
    const int64_t a_stride = round_up(p->k, lanes) + 3 * lanes;
    const int64_t a_floats = (p->m + mr + lanes) * a_stride;
    CONSTANTS(s, {"MR", mr}, {"NR", THIN_COLUMNS}, {"KR", prefetches ? 4 : 8}, {"MOST_ROWS", rows},
              {"A_ALONG_K", p->a.along_k}, {"B_ALONG_K", p->b.along_k}, {"PREFETCH", prefetches});
    SIZES(s, {"BATCH", p->batches}, {"N", p->n}, {"K", p->k}, {"A_RUN", p->a.runs.length},
          {"B_RUN", p->b.runs.length}, {"C_RUN", p->c.length});
    ARGUMENTS(s, {"M", p->m}, {"NC", nc}, {"A_STRIDE", a_stride}, {"C_START", a_floats});
    add_sized_scratch(s, 4 * (a_floats + (p->m + mr) * (nc + lanes)), s->threads);
    emit_operand(s, "load_b", p, p->b);
    emit_hooks_but_b(s, p);
    add_launch(s, p->b.along_k ? "contract, thin, dot products" : "contract, thin, by rows",
               "contract_thin.c", p->c.length);
}

/* `product` has its columns where the store wants its lanes. Exchanging its operands may fill the
 * lanes better or leave less to pack, at the price of transposing the result. */
static void schedule_packed(Scheduler *s, Product product, const Matmul *stored) {
    if (!s->graph->sizes_vary && product.k.count == 1 && stored->m > 1) {
        const Matmul turned = matmul_of(s, product_transposed(product), true);
        if (packed_cost(s, &turned) < packed_cost(s, stored)) {
            cpu_schedule_packed(s, &turned);
            return;
        }
    }
    cpu_schedule_packed(s, stored);
}

static bool schedule_matmul(Scheduler *s) {
    const Product product = contraction_as_product(s->kernel->work);
    const Matmul straight = matmul_of(s, product, false);
    const Matmul swapped = matmul_of(s, product_transposed(product), false);
    const Matmul *stored =
        runs_cost(s, NULL, straight.c) <= runs_cost(s, NULL, swapped.c) ? &straight : &swapped;
    /* Where sizes vary, only a vector is worth another orientation, and so another binary. */
    const bool settled = s->graph->sizes_vary && straight.m > 1 && straight.n > 1;
    const Matmul *wide = settled ? stored : straight.m <= straight.n ? &straight : &swapped;
    /* A deep product can afford to scatter its results. */
    const bool deep = stored->k >= 256;
    /* Weights that are packed once suit any number of rows. */
    const bool frozen = wide == stored && wide->n >= s->lanes && wide->b.node->frozen;
    if (!frozen && suits_thin(s, wide) && (wide == stored || wide->m <= 4 || deep))
        schedule_thin(s, wide);
    else if (!frozen && !settled && (wide->m == 1 || wide->n * wide->m < s->lanes))
        return false; /* Nothing that is packed would be used twice. */
    else
        schedule_packed(s, stored == &straight ? product : product_transposed(product), stored);
    return true;
}

void cpu_schedule_contract(Scheduler *s) {
    const Node *contraction = s->kernel->work;
    choose_threads(s, (double)node_elements(contraction->args[CONTRACT_A]) / s->lanes / 2 +
                          (double)node_elements(contraction) / s->lanes * store_cost(s));
    if (contraction->dtype == F32 && (cpu_schedule_filter_gradient(s) || cpu_schedule_winograd(s) ||
                                      cpu_schedule_convolution(s) || schedule_matmul(s)))
        return;
    if (contraction->dtype == F64 && cpu_schedule_doubles(s))
        return;
    Schedule *schedule = s->emitter->schedule;
    const Kernel products = kernel_as_reduce(schedule->plan, s->kernel);
    Scheduler general = scheduler_start(s->target, schedule, &products);
    cpu_schedule_reduce(&general);
}
