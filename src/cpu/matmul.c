#include "cpu/matmul.h"

enum { MOST_TAPS = 128 };

/* Where sizes vary, the layout alone decides, so that short extents need no binary of their own. */
double runs_cost(const Scheduler *s, Node *node, Runs runs) {
    const bool by_layout = s->graph->sizes_vary && runs.length > 1 && !runs.outer.count;
    return by_layout ? lane_fit(s->emitter, node, runs.inner).cost : runs.cost;
}

static Reading reading_of(const Scheduler *s, Node *node, Axes own, Axes k) {
    const Runs along_k = runs_in_order(s, node, k), along_own = runs_in_order(s, node, own);
    if (own.count == 0 || runs_cost(s, node, along_k) < runs_cost(s, node, along_own))
        return (Reading){node, true, own, {0}, along_k};
    return (Reading){node, false, k, {0}, along_own};
}

Matmul matmul_of(const Scheduler *s, Product product, bool c_along_m) {
    const Shape *shape = &product.a->shape;
    Matmul p = {.batch = product.batch,
                .c_lines = runs_axes(c_along_m ? best_runs(s, product.b, false, product.n)
                                               : best_runs(s, product.a, false, product.m)),
                .c = best_runs(s, NULL, true, c_along_m ? product.m : product.n),
                .c_along_m = c_along_m,
                .batches = axes_extent(product.batch, shape),
                .m = axes_extent(product.m, shape),
                .n = axes_extent(product.n, shape),
                .k = axes_extent(product.k, shape)};
    const Axes k = runs_axes(best_runs(s, p.m > p.n ? product.a : product.b, false, product.k));
    p.k_axes = k;
    p.a = reading_of(s, product.a, c_along_m ? runs_axes(p.c) : p.c_lines, k);
    p.b = reading_of(s, product.b, c_along_m ? p.c_lines : runs_axes(p.c), k);
    if (!p.b.along_k && k.count > 1 && p.k <= MOST_TAPS * shape->dim[k.axis[0]]) {
        p.b.groups = AXES(k.axis[0]);
        p.b.taps = axes_without(k, p.b.groups);
    }
    return p;
}

/* The first run starts where a vector does, but later ones may not. */
static bool runs_are_unaligned(const Scheduler *s, Runs runs) {
    return runs.outer.count && runs.length % s->lanes;
}

void emit_operand(const Scheduler *s, const char *name, const Matmul *p, Reading reading) {
    const Frame frame = {{{"batch", p->batch},
                          {"group", reading.groups},
                          {"tap", reading.taps},
                          {"run", reading.runs.outer},
                          {"at", reading.runs.inner}},
                         4,
                         s->lanes,
                         runs_are_unaligned(s, reading.runs)};
    Node *node = reading.node;
    if (s->kernel->work->tf32)
        node = ir_unary(s->graph, OP_ROUND_TF32, node);
    emit_load_hook(s->emitter, name, node, &frame);
}

void emit_hooks_but_b(const Scheduler *s, const Matmul *p) {
    emit_condition_hook(s->emitter, s->lanes);
    emit_operand(s, "load_a", p, p->a);
    const Frame frame = {
        {{"batch", p->batch}, {"line", p->c_lines}, {"run", p->c.outer}, {"at", p->c.inner}},
        3,
        s->lanes,
        runs_are_unaligned(s, p->c)};
    emit_store_hook(s->emitter, "store", &frame);
}
