/* Re-rolling: the steps that tracing makes of a Python loop become a NODE_LOOP again.
 *
 * Legal where every step does the same to the state (recurrence.c), that fits a Cell (cell.c), and
 * nothing that the steps read from outside depends on the state. Products are regrouped only as
 * sums may be. Each step's state becomes a slice of the loop's result and the outside values become
 * stacks, which leaves all work that is off the state's cycle for batch.c. */
#include "base/integers.h"
#include "base/text.h"
#include "ir/view.h"
#include "rewrite/cell.h"
#include "rewrite/steps.h"

enum {
    SEARCH_VISITS_PER_NODE = 256, /* Keeps the search linear in the size of the graph. */
    /* Steps of one column that may stay outside the loop, such as the last step's gates. */
    MOST_RECOMPUTED = 2,
    /* A step with this many multiplications runs best as contractions of its own. */
    LARGE_STEP = 1 << 28,
    /* Padding may multiply a step's work by this much, or by more while the step stays small. */
    MOST_PADDING = 3,
    SMALL_STEP = 1 << 19,
    /* With no product and no use for its history, a loop is best fused into one map, unless it is
     * long and that history stays in cache. */
    LONG_LOOP = 16,
    CACHED_BYTES = 1 << 20,
    /* Packing weights that outgrow the cache costs a few steps, which this many rows repay. */
    UNCACHED_WEIGHTS = 2 << 20,
    REPAYING_ROWS = 32,
};

typedef struct Reroll {
    Pass *pass;
    const Recurrence *recurrence;
    int64_t weight_bytes; /* The most that the back end's loop is good for, or 0. */
    LoopRequest request;
    RolledLoop whole;
    int *outside_uses; /* By id. */
    bool keeps_history;
    Node **slices; /* By id: what a state's node becomes. */
    Arena *arena;  /* The recurrence's. */
} Reroll;

static bool rearranges(const Node *node) {
    return node->kind == NODE_VIEW || node->kind == NODE_RESHAPE || node->kind == NODE_CONCAT;
}

/* By column, at how many steps its node would still be needed if the columns with `stacks` were
 * results of the loop. Without `stacks`, every computed column counts as one. */
static int *count_needed(const Reroll *reroll, Node *const *stacks) {
    const Recurrence *recurrence = reroll->recurrence;
    Arena *arena = reroll->arena;
    int *counts = NEW_ARRAY(arena, int, recurrence->column_count);
    bool *needed = NEW_ARRAY(arena, bool, reroll->pass->known);
    for (int step = recurrence->steps - 1; step >= 0; step--) {
        for (int column = recurrence->column_count - 1; column >= 0; column--) {
            const Node *node = recurrence->nodes[step][column];
            if (!node || !(needed[node->id] || reroll->outside_uses[node->id] > 0))
                continue;
            counts[column]++;
            for (int i = 0; (stacks ? !stacks[column] : rearranges(node)) && i < node->arg_count;
                 i++)
                needed[node->args[i]->id] = true;
        }
    }
    return counts;
}

/* Finds which values of the steps the rest of the graph uses. */
static void survey_uses(Reroll *reroll) {
    const Recurrence *recurrence = reroll->recurrence;
    const Pass *pass = reroll->pass;
    reroll->outside_uses = arena_copy(reroll->arena, pass->uses, (size_t)pass->known * sizeof(int));
    bool *counted = NEW_ARRAY(reroll->arena, bool, pass->known);
    for (int step = 0; step < recurrence->steps; step++) {
        for (int column = 0; column < recurrence->column_count; column++) {
            const Node *node = recurrence->nodes[step][column];
            if (!node || counted[node->id])
                continue;
            counted[node->id] = true;
            for (int i = 0; i < node->arg_count; i++)
                reroll->outside_uses[node->args[i]->id]--;
        }
    }
    const int *needed = count_needed(reroll, NULL);
    bool *wanted = NEW_ARRAY(reroll->arena, bool, recurrence->column_count);
    for (int column = 0; column < recurrence->column_count; column++) {
        const Node *model = recurrence->columns[column].model;
        wanted[column] = needed[column] > MOST_RECOMPUTED && !rearranges(model);
        reroll->keeps_history |= wanted[column] && 2 * needed[column] > recurrence->steps;
        reroll->request.has_product |= model->kind == NODE_CONTRACT;
    }
    reroll->request.wanted = wanted;
}

static bool reads_a_sequence(const Recurrence *recurrence) {
    for (int column = 0; column < recurrence->column_count; column++) {
        const Column *last = &recurrence->columns[column];
        const Node *before = recurrence->nodes[recurrence->steps - 2][column];
        for (int i = 0; before && i < before->arg_count; i++)
            if (last->sources[i].column == OUTSIDE && before->args[i] != last->model->args[i] &&
                before->args[i]->kind != NODE_CONST)
                return true;
    }
    return false;
}

static bool better_fused(const Recurrence *recurrence) {
    const Node *state = recurrence->columns[recurrence->column_count - 1].model;
    return recurrence->steps < LONG_LOOP || node_bytes(state) > CACHED_BYTES / recurrence->steps ||
           !reads_a_sequence(recurrence);
}

static void build_whole(void *context) {
    Reroll *reroll = context;
    reroll->whole = roll_steps(reroll->pass->graph, reroll->arena, &reroll->request);
}

/* Whether the loop would need, through its arguments, a node that it replaces. */
static bool feeds_itself(const Reroll *reroll) {
    const Graph *graph = reroll->pass->graph;
    const Node *loop = reroll->whole.loop;
    bool *needed = NEW_ARRAY(reroll->arena, bool, graph->nodes.count);
    needed[loop->id] = true;
    for (int id = loop->id; id >= 0; id--)
        for (int i = 0; needed[id] && i < graph->nodes.items[id]->arg_count; i++)
            needed[graph->nodes.items[id]->args[i]->id] = true;
    for (int step = 0; step < reroll->recurrence->steps; step++) {
        for (int column = 0; column < reroll->recurrence->column_count; column++) {
            const Node *node = reroll->recurrence->nodes[step][column];
            if (node && reroll->whole.stacks[column] && needed[node->id])
                return true;
        }
    }
    return false;
}

/* How many steps one loop may take, so that what it stores and eager would not stays small. */
static int64_t longest_stretch(const Reroll *reroll) {
    const Node *loop = reroll->whole.loop;
    int stored = loop->cell->states - reroll->keeps_history;
    for (int feed = 0; feed < loop->cell->feeds; feed++)
        stored += node_varies_along(loop->args[loop->cell->states + feed], 0);
    return STACKED_BYTES_LIMIT / max_of(stored * (node_bytes(loop) / loop->shape.dim[0]), 1);
}

static const char *objection(Reroll *reroll) {
    const balun_status status = attempt(build_whole, reroll);
    if (status == BALUN_UNSUPPORTED)
        return formatted(reroll->arena, "%s", balun_error_message());
    if (status != BALUN_OK)
        fail(status, "%s", balun_error_message());
    const Node *loop = reroll->whole.loop;
    const double width = (double)loop->shape.dim[2];
    const double weights = width * width * loop->cell->gates, batch = (double)loop->shape.dim[1];
    if (batch * weights >= LARGE_STEP)
        return "each step is large enough to run alone";
    const double limit = (double)reroll->weight_bytes;
    if (limit > 0 && weights * dtype_size(F32) > limit)
        return "its weights do not fit on chip";
    if (weights > UNCACHED_WEIGHTS && batch * (double)loop->shape.dim[0] < REPAYING_ROWS)
        return "it is too short to repay packing its weights";
    if (batch * weights > SMALL_STEP && weights > MOST_PADDING * reroll->whole.useful_weights)
        return "its layers differ too much in width";
    if (longest_stretch(reroll) < FEWEST_STEPS)
        return "its history would take too much memory";
    if (feeds_itself(reroll))
        return "a step reads a much earlier state, or an input that the loop changes";
    const int *needed = count_needed(reroll, reroll->whole.stacks);
    for (int column = 0; column < reroll->recurrence->column_count; column++)
        if (needed[column] > MOST_RECOMPUTED && !reroll->whole.stacks[column] &&
            !rearranges(reroll->recurrence->columns[column].model))
            return "values inside its steps are used elsewhere";
    return NULL;
}

/* The least length above `width` that a step's products sum over, or 0. */
static int64_t next_width(const Recurrence *recurrence, int64_t width) {
    int64_t next = 0;
    for (int column = 0; column < recurrence->column_count; column++) {
        const Node *model = recurrence->columns[column].model;
        if (model->kind != NODE_CONTRACT || model->axes != 1)
            continue;
        const int64_t length = model->args[CONTRACT_A]->shape.dim[model->shape.rank];
        if (length > width)
            next = next ? min_of(next, length) : length;
    }
    return next;
}

/* Tries each axis of the state as the width, from the last, as it is and then padded. Returns NULL,
 * or why the first does not do. */
static const char *choose_loop(Reroll *reroll) {
    const Recurrence *recurrence = reroll->recurrence;
    const Shape *shape = &recurrence->columns[recurrence->column_count - 1].model->shape;
    const char *first_reason = NULL;
    LoopRequest *request = &reroll->request;
    /* An axis of extent 1 would fit any short product as scalar gates, so those come last. */
    for (int unit = 0; unit < 2; unit++) {
        for (int axis = (int)max_of(shape->rank - 1, 0); axis >= 0; axis--) {
            request->width_axis = axis;
            request->width = shape->rank ? shape->dim[axis] : 1;
            if ((request->width == 1) != unit)
                continue;
            for (; request->width; request->width = next_width(recurrence, request->width)) {
                const char *reason = objection(reroll);
                if (!reason)
                    return NULL;
                first_reason = first_reason ? first_reason : reason;
            }
        }
    }
    return first_reason;
}

static void slice_results(Reroll *reroll, const RolledLoop *rolled) {
    Graph *graph = reroll->pass->graph;
    for (int step = 0; step < reroll->request.steps; step++) {
        for (int column = 0; column < reroll->recurrence->column_count; column++) {
            const Node *node = reroll->recurrence->nodes[reroll->request.first + step][column];
            if (node && rolled->stacks[column])
                reroll->slices[node->id] = stack_step(graph, rolled->stacks[column], step);
        }
    }
}

static Node *visit(void *context, Node *node) {
    const Reroll *reroll = context;
    return reroll->slices[node->id];
}

static void replace_steps(Reroll *reroll) {
    Pass *pass = reroll->pass;
    LoopRequest *request = &reroll->request;
    const int steps = reroll->recurrence->steps;
    const int stretches = (int)ceil_div(steps, longest_stretch(reroll));
    reroll->slices = NEW_ARRAY(reroll->arena, Node *, pass->known);
    for (int left = stretches; left > 0; left--) {
        request->steps = (int)ceil_div(steps - request->first, left);
        const RolledLoop rolled =
            stretches == 1 ? reroll->whole : roll_steps(pass->graph, reroll->arena, request);
        slice_results(reroll, &rolled);
        request->first += request->steps;
        request->previous = rolled.loop;
    }
    pass_run(pass, visit, reroll);

    const Node *loop = reroll->whole.loop;
    Text note = {.arena = pass->graph->arena};
    text_add(&note, "rolled %d steps into a loop (width %lld, states %d, gates %d)", steps,
             (long long)loop->shape.dim[2], loop->cell->states, loop->cell->gates);
    if (stretches > 1)
        text_add(&note, ", run in %d stretches to bound its memory", stretches);
    graph_note(pass->graph, text_string(&note));
}

static bool take(const void *weight_bytes, Pass *pass, const Recurrence *recurrence, bool first) {
    Reroll reroll = {pass, recurrence, *(const int64_t *)weight_bytes,
                     .request = {recurrence, .steps = recurrence->steps},
                     .arena = recurrence->arena};
    survey_uses(&reroll);
    if (!reroll.request.has_product && !reroll.keeps_history && better_fused(recurrence))
        return false;
    const char *reason = choose_loop(&reroll);
    if (!reason)
        replace_steps(&reroll);
    else if (first)
        graph_note(pass->graph, formatted(pass->graph->arena, "left %d steps unrolled: %s",
                                          recurrence->steps, reason));
    return !reason;
}

void reroll_loops(Graph *graph, int64_t weight_bytes) {
    int64_t budget = SEARCH_VISITS_PER_NODE * (int64_t)graph->nodes.count;
    for (bool rolled = true; rolled && budget > 0;) {
        Pass pass = pass_start(graph);

        rolled = find_recurrences(&pass, &budget, take, &weight_bytes);
    }
    if (budget <= 0)
        graph_note(graph, "stopped looking for loops: the search has had its share of the compile");
}
