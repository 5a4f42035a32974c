/* Drops the checks of indices that cannot be out of range, such as those from arange or argmax.
 *
 * Legal always: each integer and truth value gets a range that holds all its elements, whatever the
 * inputs are, and a check goes only if its range is "false". Floats take no part. */
#include "base/integers.h"
#include "rewrite/pass.h"

/* Ranges past this count as unknown, so that neither a sum nor a product of two overflows. */
enum { LARGEST_BOUND = INT32_MAX };

static const Interval unknown = {INT64_MIN, INT64_MAX};

static bool is_known(Interval range) {
    return range.low >= -LARGEST_BOUND && range.high <= LARGEST_BOUND;
}

static Interval either(Interval a, Interval b) {
    return (Interval){min_of(a.low, b.low), max_of(a.high, b.high)};
}

static Interval scaled(Interval a, int64_t factor) {
    return (Interval){min_of(a.low * factor, a.high * factor),
                      max_of(a.low * factor, a.high * factor)};
}

static Interval range_of_map(const Node *map, const Interval *ranges) {
    const Interval a = ranges[map->args[0]->id], b = ranges[map->args[map->arg_count > 1]->id];
    const bool known = is_known(a) && is_known(b);
    switch (map->op) {
    case OP_ADD: return known ? (Interval){a.low + b.low, a.high + b.high} : unknown;
    case OP_SUB: return known ? (Interval){a.low - b.high, a.high - b.low} : unknown;
    case OP_MUL: return known ? either(scaled(a, b.low), scaled(a, b.high)) : unknown;
    case OP_MIN: return (Interval){min_of(a.low, b.low), min_of(a.high, b.high)};
    case OP_MAX: return (Interval){max_of(a.low, b.low), max_of(a.high, b.high)};
    case OP_OR: return map->dtype == BOOL ? (Interval){a.low | b.low, a.high | b.high} : unknown;
    case OP_LT: return known ? (Interval){a.high < b.low, a.low < b.high} : unknown;
    case OP_LE: return known ? (Interval){a.high <= b.low, a.low <= b.high} : unknown;
    case OP_WHERE: {
        const Interval otherwise = ranges[map->args[2]->id];
        return a.low ? b : !a.high ? otherwise : either(b, otherwise);
    }
    default: return unknown;
    }
}

/* Of an I64 or BOOL node. Narrower integers could wrap. */
static Interval range_of(const Node *node, const Interval *ranges) {
    const Interval value = {node->value.integer, node->value.integer};
    switch (node->kind) {
    case NODE_CONST: return value;
    case NODE_IOTA: return (Interval){0, node->shape.dim[0] - 1};
    case NODE_MAP: return range_of_map(node, ranges);
    case NODE_RESHAPE: return ranges[node->args[0]->id];
    case NODE_VIEW:
        return node->padded ? either(value, ranges[node->args[0]->id]) : ranges[node->args[0]->id];
    case NODE_RESULT: {
        const Node *tuple = node->args[0];
        if (tuple->kind != NODE_REDUCE || !reducer_finds_position(tuple->reducer) || !node->index)
            return unknown;
        return (Interval){0, node_elements(tuple->args[0]) / node_elements(tuple) - 1};
    }
    default: return unknown;
    }
}

void drop_idle_checks(Graph *graph) {
    if (!graph->checks.count)
        return;
    const Pass pass = pass_start(graph);
    Interval *ranges = NEW_ARRAY(pass.arena, Interval, pass.known);
    for (int i = 0; i < pass.order.count; i++) {
        const Node *node = pass.order.items[i];
        Interval range =
            node->dtype == I64 || node->dtype == BOOL ? range_of(node, ranges) : unknown;
        if (node->dtype == BOOL && !is_known(range))
            range = (Interval){0, 1};
        ranges[node->id] = range;
    }
    int kept = 0;
    for (int i = 0; i < graph->checks.count; i++)
        if (ranges[graph->checks.items[i].node->id].high)
            graph->checks.items[kept++] = graph->checks.items[i];
    if (kept < graph->checks.count)
        graph_note(graph, "dropped the check of indices that cannot be out of range");
    graph->checks.count = kept;
}
