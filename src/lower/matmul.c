/* Matrix products: a contract over the axes [batch, m, n, k], less those that a form lacks. */
#include "lower/formula.h"

/* `variant` says which axes the operator has beside k. */
enum { ROWS = 1, COLUMNS = 2, BATCH = 4 };

static Node *product(const Call *call, Node *a, Node *b) {
    Graph *g = call->graph;
    const int batch = (call->row->variant & BATCH) != 0, rows = (call->row->variant & ROWS) != 0;
    const int columns = (call->row->variant & COLUMNS) != 0;
    DEMAND(a->shape.rank == batch + rows + 1 && b->shape.rank == batch + 1 + columns,
           "the factors must have %d and %d axes", batch + rows + 1, batch + 1 + columns);
    demand_same_dtype(a, b);
    DEMAND(a->dtype != BOOL, "it is not defined on bool");
    DEMAND(!batch || a->shape.dim[0] == b->shape.dim[0], "the batch sizes must be equal");
    const int64_t depth = a->shape.dim[batch + rows];
    DEMAND(depth == b->shape.dim[batch], "the inner sizes %lld and %lld must be equal",
           (long long)depth, (long long)b->shape.dim[batch]);

    Shape shape = a->shape;
    shape.rank--;
    if (columns)
        shape_append(&shape, b->shape.dim[batch + 1]);
    const int k = shape.rank;
    shape_append(&shape, depth);
    const Axes of_a = axes_joined(axes_range(0, batch + rows), AXES(k));
    const Axes of_b =
        axes_joined(axes_joined(axes_range(0, batch), AXES(k)), axes_range(batch + rows, k));
    const bool tf32 = call->options->device == BALUN_CUDA && call->options->tf32_matmul &&
                      a->dtype == F32 && columns;
    return ir_contract(g, ir_spread(g, widened(g, a), shape, of_a),
                       ir_spread(g, widened(g, b), shape, of_b), 1, tf32);
}

static Value lower_product(const Call *call) {
    Node *a = call->arg[0].tensor;
    return tensor_value(ir_cast(call->graph, product(call, a, call->arg[1].tensor), a->dtype));
}

/* beta * self + alpha * (a @ b). With beta 0, even a NaN in self is ignored. */
static Value lower_product_and_add(const Call *call) {
    Graph *g = call->graph;
    const Value *beta = &call->arg[3], *alpha = &call->arg[4];
    demand_same_dtype(call->arg[0].tensor, call->arg[1].tensor);
    Node *y = product(call, call->arg[1].tensor, call->arg[2].tensor);
    Node *addend = operand_as(g, &call->arg[0], y->dtype, y->shape);
    y = scaled(g, y, operand_as(g, alpha, y->dtype, y->shape));
    if (beta->real != 0)
        y = add(g, y, scaled(g, addend, operand_as(g, beta, y->dtype, y->shape)));
    return tensor_value(ir_cast(g, y, call->arg[0].tensor->dtype));
}

#define SCALES ", *, Number beta=1, Number alpha=1", lower_product_and_add

const Operator matmul_operators[] = {
    {"dot", "Tensor self, Tensor tensor", lower_product},
    {"mv", "Tensor self, Tensor vec", lower_product, ROWS},
    {"mm", "Tensor self, Tensor mat2", lower_product, ROWS | COLUMNS},
    {"bmm", "Tensor self, Tensor mat2", lower_product, BATCH | ROWS | COLUMNS},
    {"addmv", "Tensor self, Tensor mat, Tensor vec" SCALES, ROWS},
    {"addmm", "Tensor self, Tensor mat1, Tensor mat2" SCALES, ROWS | COLUMNS},
    {"baddbmm", "Tensor self, Tensor batch1, Tensor batch2" SCALES, BATCH | ROWS | COLUMNS},
    {0},
};
