#include "ir/attention.h"

#include "ir/view.h"

Node *attention_feed(Graph *graph, Attention *attention, Node *feed) {
    Node **feeds = attention->args + ATTENTION_FEEDS;
    int at = 0;
    while (at < attention->feeds && feeds[at] != feed)
        at++;
    if (ATTENTION_FEEDS + at == ATTENTION_MOST_ARGS)
        return NULL;
    feeds[at] = feed;
    attention->feeds += at == attention->feeds;
    return ir_intern(graph, &(Node){.kind = NODE_PARAM, .dtype = feed->dtype, .index = 1 + at});
}

Node *ir_attention(Graph *graph, const Attention *attention) {
    Attention shaped = *attention;
    Node node = {.kind = NODE_ATTENTION,
                 .dtype = F32,
                 .shape = attention_scores_shape(shaped.args),
                 .arg_count = ATTENTION_FEEDS + shaped.feeds,
                 .args = shaped.args,
                 .reducer = shaped.reducer,
                 .formula = shaped.formula,
                 .factors = shaped.factors};
    for (int i = ATTENTION_FEEDS; i < node.arg_count; i++)
        shaped.args[i] = ir_reshape(graph, shaped.args[i], node.shape);
    node.shape.dim[2] = shaped.args[ATTENTION_VALUE]->shape.dim[2];
    return ir_intern(graph, &node);
}

static Node *spelled_out(Graph *graph, const Node *attention, Node *dots, const Node *part) {
    if (part->kind == NODE_PARAM)
        return part->index ? attention->args[ATTENTION_FEEDS + part->index - 1] : dots;
    Node *args[3] = {0}, whole = *part;
    for (int i = 0; i < part->arg_count; i++)
        args[i] = spelled_out(graph, attention, dots, part->args[i]);
    whole.shape = dots->shape;
    return ir_with_args(graph, &whole, args);
}

Node *attention_scores(Graph *graph, const Node *attention, Node *dots) {
    return spelled_out(graph, attention, dots, attention->formula);
}

typedef enum Trend { FLAT, MONOTONIC, UNKNOWN } Trend;

static bool is_monotonic_in(const Node *map, int argument) {
    switch (map->op) {
    case OP_CAST: return dtype_is_float(map->dtype);
    case OP_DIV: return argument == 0;
    case OP_WHERE: return argument > 0;
    case OP_NEG:
    case OP_EXP:
    case OP_TANH:
    case OP_SIGMOID:
    case OP_ADD:
    case OP_SUB:
    case OP_MUL:
    case OP_MAX:
    case OP_MIN:
    case OP_FMA: return true;
    default: return false;
    }
}

static Trend trend_of(const Node *part) {
    Trend trend = part->kind == NODE_PARAM && part->index == 0 ? MONOTONIC : FLAT;
    for (int i = 0; i < part->arg_count; i++) {
        const Trend own = trend_of(part->args[i]);
        if (own != FLAT)
            trend = trend == FLAT && is_monotonic_in(part, i) ? own : UNKNOWN;
    }
    return trend;
}

bool attention_is_monotonic(const Node *attention) {
    return trend_of(attention->formula) != UNKNOWN;
}

static bool chooses(const Node *part) {
    bool found = part->kind == NODE_MAP && part->op == OP_WHERE;
    for (int i = 0; !found && i < part->arg_count; i++)
        found = chooses(part->args[i]);
    return found;
}

bool attention_can_ignore_dot(const Node *attention) {
    return chooses(attention->formula) && attention_is_monotonic(attention);
}
