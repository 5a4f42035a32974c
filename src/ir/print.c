/* A graph as text:
 *
 *     %0 = f32[4, 9] input 0
 *     %1 = f32[4, 9] view %0 [i0, 8 - i1]
 *     %2 = f32[4, 9] scan %1 sum along 1
 *     output 0 = %2 */
#include "ir/inspect.h"

#include "base/integers.h"

#include <inttypes.h>

static const char *const kind_names[] = {
    [NODE_INPUT] = "input",     [NODE_CONST] = "const",
    [NODE_IOTA] = "iota",       [NODE_MAP] = "map",
    [NODE_VIEW] = "view",       [NODE_RESHAPE] = "reshape",
    [NODE_CONCAT] = "concat",   [NODE_REDUCE] = "reduce",
    [NODE_SCAN] = "scan",       [NODE_CONTRACT] = "contract",
    [NODE_LOOP] = "loop",       [NODE_RESULT] = "result",
    [NODE_PARAM] = "param",     [NODE_GATHER] = "gather",
    [NODE_SCATTER] = "scatter", [NODE_ATTENTION] = "attention",
};

static void print_value(Text *text, const Node *node) {
    if (dtype_is_float(node->dtype))
        text_add(text, " %.*g", node->dtype == F64 ? 17 : 9, node->value.real);
    else
        text_add(text, " %" PRId64, node->value.integer);
}

static void print_affine(Text *text, const Affine *affine, int rank) {
    const size_t start = text->length;
    if (affine->offset)
        text_add(text, "%" PRId64, affine->offset);
    for (int axis = 0; axis < rank; axis++) {
        const int64_t step = affine->step[axis];
        if (!step)
            continue;
        if (text->length > start)
            text_add(text, step < 0 ? " - " : " + ");
        else if (step < 0)
            text_add(text, "-");
        if (magnitude(step) != 1)
            text_add(text, "%" PRId64 " ", magnitude(step));
        text_add(text, "i%d", axis);
    }
    if (text->length == start)
        text_add(text, "0");
}

static void print_view(Text *text, const Node *node) {
    text_add(text, " [");
    for (int row = 0; row < node->args[0]->shape.rank; row++) {
        text_add(text, "%s", row ? ", " : "");
        print_affine(text, &node->view[row], node->shape.rank);
    }
    text_add(text, "]");
    if (node->padded) {
        text_add(text, " else");
        print_value(text, node);
    }
}

static void print_cell(Text *text, const Cell *cell) {
    text_add(text, " next");
    for (int state = 0; state < cell->states; state++)
        text_add(text, " %%%d", cell->next[state]->id);
    for (int gate = 0; gate < cell->gates; gate++)
        text_add(text, "%s %%%d", gate ? "" : " operands", cell->operand[gate]->id);
}

static void print_node(Text *text, const Node *node) {
    text_add(text, "%%%d = %s[", node->id, dtype_name(node->dtype));
    for (int axis = 0; axis < node->shape.rank; axis++)
        text_add(text, "%s%" PRId64, axis ? ", " : "", node->shape.dim[axis]);
    text_add(text, "] %s",
             node->kind == NODE_MAP ? op_info(node->op)->name : kind_names[node->kind]);
    for (int i = 0; i < node->arg_count; i++)
        text_add(text, " %%%d", node->args[i]->id);
    switch (node->kind) {
    case NODE_INPUT:
    case NODE_PARAM:
    case NODE_RESULT: text_add(text, " %d", node->index); break;
    case NODE_CONST: print_value(text, node); break;
    case NODE_VIEW: print_view(text, node); break;
    case NODE_CONCAT: text_add(text, " along %d", node->axis); break;
    case NODE_SCATTER:
    case NODE_REDUCE: text_add(text, " %s", reducer_name(node->reducer)); break;
    case NODE_SCAN: text_add(text, " %s along %d", reducer_name(node->reducer), node->axis); break;
    case NODE_CONTRACT: text_add(text, "%s", node->tf32 ? " tf32" : ""); break;
    case NODE_ATTENTION:
        text_add(text, " %s of %%%d", reducer_name(node->reducer), node->formula->id);
        break;
    case NODE_LOOP: print_cell(text, node->cell); break;
    default: break;
    }
    text_add(text, "\n");
}

/* The live nodes, and the expressions of their cells and formulas. */
static bool *shown_nodes(const Graph *graph) {
    bool *shown = graph_live_nodes(graph, graph->arena);
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        const Node *node = graph->nodes.items[id];
        if (!shown[id])
            continue;
        for (int i = 0; i < node->arg_count; i++)
            shown[node->args[i]->id] = true;
        if (node->formula)
            shown[node->formula->id] = true;
        for (int state = 0; node->cell && state < node->cell->states; state++)
            shown[node->cell->next[state]->id] = true;
        for (int gate = 0; node->cell && gate < node->cell->gates; gate++)
            shown[node->cell->operand[gate]->id] = true;
    }
    return shown;
}

void graph_print(const Graph *graph, Text *text) {
    const bool *shown = shown_nodes(graph);
    for (int id = 0; id < graph->nodes.count; id++)
        if (shown[id])
            print_node(text, graph->nodes.items[id]);
    for (int i = 0; i < graph->outputs.count; i++)
        text_add(text, "output %d = %%%d\n", i, graph->outputs.items[i].node->id);
    for (int i = 0; i < graph->updates.count; i++)
        text_add(text, "update %d = %%%d\n", graph->updates.items[i].input,
                 graph->updates.items[i].node->id);
    for (int i = 0; i < graph->checks.count; i++)
        text_add(text, "fail if %%%d\n", graph->checks.items[i].node->id);
}
