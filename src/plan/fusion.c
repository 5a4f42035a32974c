/* Reduces, scans, contractions and loops are always roots. Another node joins the epilogue of the
 * last root that it depends on, provided that it needs just one element of that root. Failing that
 * it is recomputed by its readers, unless the caller wants it or recomputing costs too much.
 *
 * "Last" is by depth, which puts every root after all that it reads, so fusion makes no cycles. */
#include "plan/fusion.h"

#include "base/integers.h"
#include "base/text.h"
#include "ir/view.h"

enum {
    LONGEST_UNROLLED_REDUCE = 16,
    PACKING_COPIES = 4, /* A contraction packs with few loads in flight, so it takes less. */
    MOST_INLINED_PARTS = 8,
    LARGEST_EXPRESSION = 160, /* Nodes. Bounds compile time, and recursion in the emitter. */
    LONGEST_GROWTH = 16,
    MOST_QUOTIENTS = 8,        /* In one index. Each may be spelled out in all that follow it. */
    LEAST_PART_RUN = 16,       /* Elements of a concat's part that lie side by side. */
    MEMORY_TRIP_COST = 32,     /* In the units of OpInfo.cost. */
    GATHER_COST = 16,          /* Likewise. */
    INDEX_COMPARISON_COST = 9, /* It goes lane by lane. A mask that all heads read is stored. */
    CONTRACTION_TILE = 128,    /* How many products one fetch of an operand element serves. */
};

typedef struct Tally {
    int readers;
    int uses;       /* As an argument, by views too. */
    double rereads; /* How often one reader fetches each element. */
    double spread;  /* How many times a view repeats it, or a map of it. */
    bool wanted;    /* By the caller. */
    int64_t copies; /* Of its expression, in the short reduces that read it, spelled out. */
    bool is_part;   /* Of a concat. */
    int quotients;  /* That reshapes add to an index, since memory or since the root. */
    Node *last;     /* The last root that it depends on; itself, for a root. */
    int depth;      /* Of a root. */
    int64_t cost,
        size; /* Of computing one element from memory. For a root, size is its kernel's. */
} Tally;

typedef struct Fuser {
    Graph *graph;
    Fusion *fusion;
    Tally *tally;
} Fuser;

static int64_t reduced_length(const Node *reduce) {
    const Shape *shape = &reduce->args[0]->shape;
    return axes_extent(axes_range(reduce->shape.rank, shape->rank), shape);
}

bool reduce_unrolls(const Graph *graph, const Node *node) {
    /* A single axis may be one whose size varies, and each length would be another kernel. */
    const bool may_vary = graph->sizes_vary && node->axes == 1;
    return node->kind == NODE_REDUCE && !node_is_tuple(node) &&
           reduced_length(node) <= (may_vary ? 3 : LONGEST_UNROLLED_REDUCE);
}

static bool is_heavy(const Graph *graph, const Node *node) {
    return node->kind == NODE_SCAN || node->kind == NODE_SCATTER || node->kind == NODE_CONTRACT ||
           node->kind == NODE_LOOP || node->kind == NODE_ATTENTION ||
           (node->kind == NODE_REDUCE && !reduce_unrolls(graph, node));
}

static bool rearranges(const Node *node) {
    return node->kind == NODE_VIEW || node->kind == NODE_RESHAPE;
}

static int64_t copies_of_arguments(const Graph *graph, const Node *reader, const Tally *own) {
    if (reduce_unrolls(graph, reader))
        return min_of(max_of(own->copies, 1) * reduced_length(reader), LONGEST_UNROLLED_REDUCE);
    if (reader->kind == NODE_CONTRACT)
        return PACKING_COPIES;
    return is_heavy(graph, reader) ? 1 : own->copies;
}

/* A reader of a view counts as a reader of what it views. */
static void count_reads(const Graph *graph, Tally *tally, const Node *reader) {
    const Tally *own = &tally[reader->id];
    const int64_t copies = copies_of_arguments(graph, reader, own);
    for (int i = 0; i < reader->arg_count; i++) {
        tally[reader->args[i]->id].uses++;
        tally[reader->args[i]->id].is_part |= reader->kind == NODE_CONCAT;
    }
    /* The direct operands of a guarded contraction, and what only they need, are seldom read. */
    for (int i = 0; (own->readers || own->wanted) && i < reader->arg_count; i++) {
        if (is_direct_operand(reader, i))
            continue;
        const Node *arg = reader->args[i];
        double rereads = reader->kind == NODE_CONTRACT ? 1.0 / CONTRACTION_TILE : 1;
        if (rearranges(reader))
            rereads = (own->wanted && own->rereads < 1 ? 1 : own->rereads) *
                      (double)node_elements(reader) / (double)node_elements(arg);
        else if (reader->kind == NODE_GATHER)
            rereads = (double)node_elements(reader) / (double)node_elements(arg);
        if (reader->kind == NODE_VIEW && rereads > 1)
            tally[arg->id].spread = rereads;
        else if (own->spread && (reader->kind == NODE_MAP || node_is_bijective(reader)))
            tally[arg->id].spread = own->spread;
        tally[arg->id].copies = max_of(tally[arg->id].copies, copies);
        tally[arg->id].readers += rearranges(reader) ? own->readers + own->wanted : 1;
        if (rereads > tally[arg->id].rereads)
            tally[arg->id].rereads = rereads;
    }
}

/* Among roots of one depth the largest comes last, so that it is the one to take an epilogue. */
static Node *later_root(const Fuser *fuser, Node *a, Node *b) {
    if (!a || !b)
        return a ? a : b;
    int64_t order = fuser->tally[a->id].depth - fuser->tally[b->id].depth;
    order = order ? order : node_elements(a) - node_elements(b);
    order = order ? order : a->id - b->id;
    return order > 0 ? a : b;
}

static bool has_one_use(const Fuser *fuser, const Node *node) {
    return fuser->tally[node->id].uses == 1 && !fuser->tally[node->id].wanted;
}

/* Nothing else reads such parts, so they can wait for all that the concat's epilogue needs. */
static bool can_be_shared_out(const Fuser *fuser, const Node *node) {
    bool any = false;
    for (int i = 0; node->kind == NODE_CONCAT && i < node->arg_count; i++) {
        const Node *part = node->args[i];
        if (part->kind != NODE_CONST && !(part->kind == NODE_CONTRACT && has_one_use(fuser, part)))
            return false;
        any |= part->kind == NODE_CONTRACT;
    }
    return any;
}

/* Whether its kernel can store a part in the concat instead of elsewhere. */
static bool is_made_in_place(const Fuser *fuser, const Node *part) {
    if (!fuser->fusion[part->id].root || fuser->tally[part->id].wanted)
        return false;
    while (rearranges(part) && has_one_use(fuser, part->args[0]))
        part = part->args[0];
    return !rearranges(part);
}

/* Readers then load one tensor rather than choose among several. A concat that grows into another
 * is worth a copy of its first parts, which the larger ones inherit. */
static bool is_better_stored(const Fuser *fuser, const Node *node) {
    if (node->kind != NODE_CONCAT)
        return false;
    int in_place = 0;
    for (int i = 0; i < node->arg_count; i++) {
        const Shape *shape = &node->args[i]->shape;
        if (node->axis && axes_extent(axes_range(node->axis, shape->rank), shape) < LEAST_PART_RUN)
            return false;
        in_place += is_made_in_place(fuser, node->args[i]);
    }
    const Tally *tally = &fuser->tally[node->id];
    return in_place == node->arg_count || (in_place && tally->is_part && tally->uses > 1);
}

/* A run of n axes takes n - 1 divisions to tell apart. Each reshape also multiplies the factors
 * of an index, so it counts for two at least. */
static int quotients_of(const Node *node) {
    Axes from, to;
    int quotients = 0, from_axis = 0, to_axis = 0;
    while (node->kind == NODE_RESHAPE &&
           next_reshape_run(&node->args[0]->shape, &from_axis, &from, &node->shape, &to_axis, &to))
        quotients += (int)max_of(from.count, to.count) - 1;
    return quotients == 1 ? 2 : quotients;
}

static void make_root(Fuser *fuser, Node *node) {
    Tally *tally = &fuser->tally[node->id];
    tally->depth = tally->last ? fuser->tally[tally->last->id].depth + 1 : 1;
    tally->last = node;
    tally->quotients = 0;
    const Node in_order = {.kind = NODE_PARAM, .dtype = F32, .shape = node->shape, .index = -1};
    Fusion *fusion = &fuser->fusion[node->id];
    fusion->root = node;
    fusion->arrangement = ir_intern(fuser->graph, &in_order);
    fusion->shared_out = can_be_shared_out(fuser, node);
    for (int i = 0; node->kind == NODE_CONCAT && !fusion->shared_out && i < node->arg_count; i++)
        fusion->piecewise |= i >= MOST_INLINED_PARTS || fuser->fusion[node->args[i]->id].root;
}

static bool join_epilogue(Fuser *fuser, Node *node) {
    Node *root = fuser->tally[node->id].last;
    /* A frozen root is computed once, unless its kernel takes in something that changes. */
    if (!root || fuser->fusion[root->id].piecewise || (root->frozen && !node->frozen))
        return false;
    /* A crop masks the stores behind it. Several of one tensor would each have their own. */
    const bool crops = (root->kind == NODE_CONTRACT || root->kind == NODE_ATTENTION ||
                        fuser->fusion[root->id].shared_out) &&
                       node_is_crop(node) && has_one_use(fuser, node->args[0]);
    if (node->kind != NODE_MAP && node->kind != NODE_RESULT && !node_is_bijective(node) && !crops)
        return false;
    Node *arrangement = NULL;
    int quotients = 0;
    for (int i = 0; i < node->arg_count; i++) {
        const Fusion *arg = &fuser->fusion[node->args[i]->id];
        if (fuser->tally[node->args[i]->id].last != root)
            continue;
        if (arg->root != root || (arrangement && arg->arrangement != arrangement))
            return false;
        arrangement = arg->arrangement;
        quotients = fuser->tally[node->args[i]->id].quotients + quotients_of(node);
    }
    const int64_t size = fuser->tally[root->id].size + fuser->tally[node->id].size - 1;
    Fusion *fusion = &fuser->fusion[node->id];
    fusion->oversized = (size > 2 * (int64_t)LARGEST_EXPRESSION && node->kind != NODE_RESULT) ||
                        quotients > MOST_QUOTIENTS;
    if (fusion->oversized)
        return false;
    fuser->tally[root->id].size = size;
    fuser->tally[node->id].quotients = quotients;
    if (rearranges(node))
        arrangement = ir_with_args(fuser->graph, node, &arrangement);
    fusion->root = root;
    fusion->arrangement = arrangement;
    return true;
}

static void add_up_arguments(Fuser *fuser, const Node *node) {
    Tally *tally = &fuser->tally[node->id];
    tally->cost = node->kind == NODE_MAP ? op_info(node->op)->cost : 0;
    if (node->kind == NODE_MAP && node->args[0]->dtype == I64 && op_info(node->op)->compares)
        tally->cost *= INDEX_COMPARISON_COST;
    tally->cost += node->kind == NODE_GATHER ? GATHER_COST : 0;
    tally->size = 1;
    for (int i = 0; i < node->arg_count; i++) {
        const Tally *arg = &fuser->tally[node->args[i]->id];
        const bool in_memory = fuser->fusion[node->args[i]->id].root;
        tally->last = later_root(fuser, tally->last, arg->last);
        tally->cost += (in_memory ? 0 : arg->cost) + (node->kind == NODE_CONCAT ? 2 : 0);
        tally->size += in_memory ? 1 : arg->size;
        if (!in_memory || rearranges(node->args[i])) /* What is stored is what that views. */
            tally->quotients = (int)max_of(tally->quotients, arg->quotients);
    }
    tally->quotients += quotients_of(node);
    if (reduce_unrolls(fuser->graph, node)) {
        tally->cost = (tally->cost + 1) * reduced_length(node);
        tally->size *= min_of(reduced_length(node), 4); /* The copies add no depth. */
    }
}

static const char *why_stored(const Node *node, const Tally *tally) {
    if (node->kind == NODE_CONCAT && node->arg_count > MOST_INLINED_PARTS)
        return "it has too many parts";
    /* A broadcast can be far larger than memory, so only a long chain of such views is cut. */
    if (rearranges(node) && node_elements(node) > node_elements(node->args[0]) &&
        tally->size <= LARGEST_EXPRESSION + LONGEST_GROWTH)
        return NULL;
    if (tally->size > LARGEST_EXPRESSION)
        return "its expression has grown too large";
    if (node->kind == NODE_RESHAPE && tally->quotients >= MOST_QUOTIENTS)
        return "it has been reshaped too often";
    if (rearranges(node))
        return NULL;
    if (node->kind == NODE_REDUCE && tally->copies * reduced_length(node) > LONGEST_UNROLLED_REDUCE)
        return "it is a reduce, and too long to spell out in its reader";
    /* Past a few rereads the tensor is small beside its reader, and a launch is what it costs. */
    const double rereads = tally->rereads < 5 ? tally->rereads : 5;
    if ((double)tally->cost * (rereads - 1) > MEMORY_TRIP_COST)
        return "its reader would compute each element many times";
    if (tally->cost * (tally->readers - 1) > MEMORY_TRIP_COST)
        return "it is costly and has several readers";
    return NULL;
}

const char *why_apart(const Fusion *fusion, const Node *reader, const Node *arg) {
    if (fusion[reader->id].oversized)
        return "its epilogue has grown too large";
    switch (reader->kind) {
    case NODE_REDUCE: return "its reader, a reduce or pool, needs other elements of it";
    case NODE_SCAN: return "its reader, a scan, needs other elements of it";
    case NODE_CONTRACT: return "its reader, a contraction, needs other elements of it";
    case NODE_SCATTER: return "its reader, a scatter, needs other elements of it";
    case NODE_GATHER: return "its reader, a gather, needs other elements of it";
    case NODE_ATTENTION: return "its reader, an attention, needs other elements of it";
    case NODE_LOOP: return "its reader, a loop, needs other elements of it";
    case NODE_VIEW:
        return node_elements(reader) > node_elements(arg)
                   ? "its reader needs other elements of it, through a broadcast, window or padding"
                   : "its reader needs other elements of it, through a slice or window";
    default:
        return fusion[reader->id].awaited == fusion[arg->id].root
                   ? "its reader needs other elements of it as well"
                   : "its reader also waits for another kernel";
    }
}

const char *describe_root(Arena *arena, const Node *root) {
    const char *name = "view";
    switch (root->kind) {
    case NODE_MAP: name = op_info(root->op)->name; break;
    case NODE_REDUCE: name = reducer_name(root->reducer); break;
    case NODE_CONCAT: name = "concat"; break;
    case NODE_SCATTER: name = "scatter"; break;
    case NODE_GATHER: name = "gather"; break;
    case NODE_SCAN: name = "scan"; break;
    case NODE_CONTRACT: name = "contraction"; break;
    case NODE_ATTENTION: name = "attention"; break;
    case NODE_LOOP: name = "loop"; break;
    default: break;
    }
    Text text = {.arena = arena};
    text_add(&text, "%s ", name);
    shape_print(&root->shape, &text);
    return text.chars;
}

static void fuse_node(Fuser *fuser, Node *node) {
    const Tally *tally = &fuser->tally[node->id];
    add_up_arguments(fuser, node);
    fuser->fusion[node->id].awaited = tally->last;
    fuser->fusion[node->id].wanted = tally->wanted;
    /* A short reduce that is spread back over its rows can become a pass, and be computed once. */
    if (is_heavy(fuser->graph, node) || can_be_shared_out(fuser, node) ||
        is_better_stored(fuser, node) || fuser->fusion[node->id].is_pool ||
        (reduce_unrolls(fuser->graph, node) && tally->spread == (double)reduced_length(node))) {
        fuser->tally[node->id].size = 1;
        make_root(fuser, node);
    } else if (!join_epilogue(fuser, node)) {
        const char *reason = tally->wanted ? NULL : why_stored(node, tally);
        if (tally->wanted || reason)
            make_root(fuser, node);
        fuser->fusion[node->id].reason = reason;
    }
}

Fusion *fuse_graph(Graph *graph, const bool *live, const Judge *judge) {
    const int count = graph->nodes.count;
    Fuser fuser = {graph, NEW_ARRAY(graph->arena, Fusion, count),
                   NEW_ARRAY(graph->arena, Tally, count)};
    for (int i = 0; i < graph->outputs.count; i++)
        fuser.tally[graph->outputs.items[i].node->id].wanted = true;
    for (int i = 0; i < graph->updates.count; i++)
        fuser.tally[graph->updates.items[i].node->id].wanted = true;
    for (int i = 0; i < graph->checks.count; i++)
        fuser.tally[graph->checks.items[i].node->id].wanted = true;
    for (int id = count - 1; id >= 0; id--)
        if (live[id])
            count_reads(graph, fuser.tally, graph->nodes.items[id]);
    for (int id = 0; id < count; id++) {
        Node *node = graph->nodes.items[id];
        fuser.fusion[id].is_pool =
            live[id] && node->kind == NODE_REDUCE && judge->pools_apart && judge->pools_apart(node);
        if (live[id])
            fuse_node(&fuser, node);
    }
    return fuser.fusion;
}
