/* Finds recurrences. It guesses that two like nodes are one state in consecutive steps, takes what
 * the later needs and the earlier does not as a step, keeps the part of that step which lies on a
 * cycle through the state, and then matches earlier steps against it for as long as they agree.
 * Only that last match has to be right: a wrong guess just finds too few steps. */
#include "rewrite/recurrence.h"

#include "base/integers.h"
#include "ir/view.h"
#include "rewrite/steps.h"

#include <string.h>

enum { MOST_GUESSES = 8, MOST_COLUMNS = 256 };

typedef struct Search {
    Pass *pass;
    int64_t *budget;
    /* By id: */
    int *position;  /* In the pass's order. */
    Node **similar; /* The latest earlier node that could be the same operation of another step. */
    bool *tried;    /* Whether it is in a recurrence that was not taken. */
} Search;

static uint64_t hash_operation(uint64_t hash, const Node *node) {
    hash = hash_bytes(hash, &node->kind, sizeof node->kind);
    hash = hash_bytes(hash, &node->dtype, sizeof node->dtype);
    hash = hash_bytes(hash, &node->op, sizeof node->op);
    return hash_bytes(hash, node->shape.dim, (size_t)node->shape.rank * sizeof(int64_t));
}

/* Nodes are similar if they and their arguments are the same operations, and the latest contraction
 * before each has the same weights. That keeps the layers of a deep network apart. */
static void link_similar_nodes(Search *search) {
    const Pass *pass = search->pass;
    const Node **latest = NEW_ARRAY(pass->arena, const Node *, pass->known);
    const uint64_t mask = (uint64_t)power_of_two_at_least(2 * (int64_t)pass->order.count) - 1;
    struct {
        uint64_t hash;
        Node *node;
    } *table = arena_alloc(pass->arena, mask + 1, sizeof *table);
    for (int at = 0; at < pass->order.count; at++) {
        Node *node = pass->order.items[at];
        search->position[node->id] = at;
        const Node *contraction = node->kind == NODE_CONTRACT ? node : NULL;
        for (int i = 0; i < node->arg_count; i++) {
            const Node *other = latest[node->args[i]->id];
            contraction =
                other && (!contraction || other->id > contraction->id) ? other : contraction;
        }
        latest[node->id] = contraction;
        if (node->kind != NODE_MAP && node->kind != NODE_CONTRACT)
            continue;

        uint64_t hash = hash_operation(HASH_SEED, node);
        for (int i = 0; i < node->arg_count; i++)
            hash = hash_operation(hash, node->args[i]);
        if (contraction)
            hash = hash_bytes(hash, &pass_shared_operand(pass, contraction)->id, sizeof(int));
        uint64_t slot = (hash ^ hash >> 32) & mask;
        while (table[slot].node && table[slot].hash != hash)
            slot = (slot + 1) & mask;
        search->similar[node->id] = table[slot].node;
        table[slot].hash = hash;
        table[slot].node = node;
    }
}

/* What a guess knows of one node among the last few steps. */
typedef struct Role {
    bool before_late, before_early; /* Whether each of the guessed pair needs it. */
    bool cyclic;
    int column;
    Node *previous, *following; /* The same operation in the neighbouring steps. */
} Role;

typedef struct Guess {
    const Search *search;
    int first, count; /* The positions that have roles. */
    Role *roles;      /* With a spare at the end, for all other nodes to be written to. */
} Guess;

static Node *node_at(const Guess *guess, int index) {
    return guess->search->pass->order.items[guess->first + index];
}

static Role *role_of(const Guess *guess, const Node *node) {
    const int index = guess->search->position[node->id] - guess->first;
    if (index >= 0 && index < guess->count)
        return &guess->roles[index];
    guess->roles[guess->count] = (Role){0};
    return &guess->roles[guess->count];
}

static bool in_last_step(const Role *role) {
    return role->before_late && !role->before_early;
}

/* Marks the last step and pairs its nodes with those of the step before. */
static void pair_steps(const Guess *guess, Node *late, Node *early) {
    *role_of(guess, late) = (Role){.before_late = true, .previous = early};
    role_of(guess, early)->before_early = true;
    for (int index = guess->count - 1; index >= 0; index--) {
        Node *node = node_at(guess, index);
        const Role *role = &guess->roles[index];
        const bool paired = role->previous && role->previous != node;
        if (paired)
            role_of(guess, role->previous)->following = node;
        const bool alike = paired && in_last_step(role) && nodes_alike(node, role->previous);
        for (int i = 0; i < node->arg_count; i++) {
            Role *argument = role_of(guess, node->args[i]);
            argument->before_late |= role->before_late;
            argument->before_early |= role->before_early;
            if (alike && !argument->previous)
                argument->previous = role->previous->args[i];
        }
    }
}

/* The role in the last step of the operation that gives `argument`, `lag` steps earlier. */
static const Role *giver_of(const Guess *guess, const Node *argument, int *lag) {
    const Role *role = role_of(guess, argument);
    for (*lag = 0; *lag < LONGEST_LAG && !in_last_step(role) && role->following; ++*lag)
        role = role_of(guess, role->following);
    return role;
}

/* All of the last step leads to the state, so what the state leads to lies on a cycle. */
static int mark_cycles(const Guess *guess) {
    Role *state = &guess->roles[guess->count - 1];
    state->cyclic = true;
    int count = 1;
    bool closed = false;
    for (int counted = 0; counted < count && count <= MOST_COLUMNS;) {
        counted = count;
        *guess->search->budget -= guess->count;
        for (int index = 0; index < guess->count; index++) {
            const Node *node = node_at(guess, index);
            Role *role = &guess->roles[index];
            for (int i = 0; in_last_step(role) && i < node->arg_count; i++) {
                int lag;
                if (!giver_of(guess, node->args[i], &lag)->cyclic)
                    continue;
                count += !role->cyclic;
                role->cyclic = closed = true;
            }
        }
    }
    return closed && count <= MOST_COLUMNS ? count : 0;
}

/* The columns of the recurrence whose state is `late` in the last step and `early` before it. */
static Recurrence guess_columns(const Search *search, Arena *arena, Node *late, Node *early) {
    const int end = search->position[late->id] + 1;
    const int period = end - 1 - search->position[early->id];
    Guess guess = {.search = search, .first = (int)max_of(end - 1 - (LONGEST_LAG + 1) * period, 0)};
    guess.count = end - guess.first;
    guess.roles = NEW_ARRAY(arena, Role, guess.count + 1);
    pair_steps(&guess, late, early);
    Recurrence recurrence = {.column_count = mark_cycles(&guess)};
    if (!recurrence.column_count)
        return recurrence;

    Column *columns = recurrence.columns = NEW_ARRAY(arena, Column, recurrence.column_count);
    for (int index = 0, count = 0; index < guess.count; index++)
        if (guess.roles[index].cyclic)
            columns[guess.roles[index].column = count++].model = node_at(&guess, index);
    for (Column *column = columns; column < columns + recurrence.column_count; column++) {
        column->sources = NEW_ARRAY(arena, Source, column->model->arg_count);
        for (int i = 0; i < column->model->arg_count; i++) {
            int lag;
            const Role *giver = giver_of(&guess, column->model->args[i], &lag);
            column->sources[i] =
                giver->cyclic ? (Source){giver->column, lag} : (Source){OUTSIDE, 0};
        }
    }
    return recurrence;
}

static bool repeats(const Column *column, const Node *node) {
    const Node *model = column->model;
    if (!nodes_alike(node, model))
        return false;
    for (int row = 0; model->kind == NODE_VIEW && row < model->args[0]->shape.rank; row++)
        if (node->view[row].offset != model->view[row].offset)
            return false;
    for (int i = 0; model->kind == NODE_CONTRACT && i < model->arg_count; i++)
        if (column->sources[i].column == OUTSIDE && node->args[i] != model->args[i])
            return false;
    return true;
}

/* An argument that makes `model` give `node`, or NULL. In a first step, a view or cast of the state
 * has been absorbed by a constant, or composed with the view that picks the initial state. */
static Node *absorbed_argument(Graph *graph, const Node *model, Node *node) {
    const Node *wanted = model->args[0];
    if (model->kind == NODE_MAP && model->op == OP_CAST && node->kind == NODE_CONST) {
        Node *argument = ir_cast(graph, node, wanted->dtype);
        return ir_cast(graph, argument, model->dtype) == node ? argument : NULL;
    }
    if (model->kind == NODE_RESHAPE)
        return ir_reshape(graph, node, wanted->shape);
    if (model->kind != NODE_VIEW || model->padded)
        return NULL;
    if (node->kind == NODE_CONST)
        return ir_const(graph, node->dtype, wanted->shape, node->value);
    Affine inverse[MAX_RANK] = {0};
    for (int axis = 0; axis < model->shape.rank; axis++) {
        for (int row = 0; row < wanted->shape.rank; row++) {
            if (model->view[row].step[axis] == 1 &&
                wanted->shape.dim[row] == model->shape.dim[axis]) {
                inverse[axis].step[row] = 1;
                break;
            }
        }
    }
    Node *argument = ir_view(graph, node, wanted->shape, inverse);
    return ir_with_args(graph, model, &argument) == node ? argument : NULL;
}

static bool agrees(Node **slot, Node *node) {
    if (*slot && *slot != node)
        return false;
    *slot = node;
    return true;
}

/* Fills in a step's `row` from the nodes in it that later steps use. The rows of the steps before
 * follow it in memory, latest first, and get the nodes that this step uses. */
static bool match_step(const Search *search, const Recurrence *recurrence, Node **row) {
    for (int at = recurrence->column_count - 1; at >= 0; at--) {
        const Column *column = &recurrence->columns[at];
        Node *const *args = row[at]->args, *absorbed = NULL;
        if (row[at]->id >= search->pass->known || !repeats(column, row[at])) {
            absorbed = absorbed_argument(search->pass->graph, column->model, row[at]);
            if (!absorbed)
                return false;
            args = &absorbed;
            row[at] = NULL;
        }
        for (int i = 0; i < (absorbed ? 1 : column->model->arg_count); i++) {
            const Source source = column->sources[i];
            if (source.column != OUTSIDE &&
                !agrees(&row[source.lag * recurrence->column_count + source.column], args[i]))
                return false;
        }
        /* A node that only the step after next would need leaves a gap in the table. */
        if (at > 0 && !row[at - 1])
            return false;
    }
    return true;
}

static void match_steps(const Search *search, Arena *arena, Recurrence *recurrence) {
    const int count = recurrence->column_count;
    LIST(Node **) rows = {0};
    Node **known = NEW_ARRAY(arena, Node *, LONGEST_LAG * count);
    for (int at = 0; at < count; at++)
        known[at] = recurrence->columns[at].model;
    while (known[count - 1]) {
        Node **row = NEW_ARRAY(arena, Node *, (LONGEST_LAG + 1) * count);
        memcpy(row, known, (size_t)(LONGEST_LAG * count) * sizeof(Node *));
        *search->budget -= count;
        if (!match_step(search, recurrence, row))
            break;
        PUSH(arena, rows, row);
        known = row + count;
    }
    recurrence->steps = rows.count;
    recurrence->nodes = NEW_ARRAY(arena, Node **, rows.count);
    for (int step = 0; step < rows.count; step++)
        recurrence->nodes[step] = rows.items[rows.count - 1 - step];
    for (int at = 0; at < LONGEST_LAG * count; at++)
        recurrence->columns[at % count].initial[at / count] = known[at];
}

static void mark_tried(Search *search, const Recurrence *recurrence) {
    for (int step = 0; step < recurrence->steps; step++)
        for (int at = 0; at < recurrence->column_count; at++)
            if (recurrence->nodes[step][at])
                search->tried[recurrence->nodes[step][at]->id] = true;
}

bool find_recurrences(Pass *pass, int64_t *budget, Taker *take, const void *context) {
    Search search = {pass, budget, NEW_ARRAY(pass->arena, int, pass->known),
                     NEW_ARRAY(pass->arena, Node *, pass->known),
                     NEW_ARRAY(pass->arena, bool, pass->known)};
    link_similar_nodes(&search);
    *budget -= pass->order.count;
    for (int at = pass->order.count - 1; at >= 0 && *budget > 0; at--) {
        Node *late = pass->order.items[at];
        Node *early = search.tried[late->id] ? NULL : search.similar[late->id];
        for (int guess = 0; early && guess < MOST_GUESSES; guess++) {
            Arena *arena = arena_scratch(pass->arena);
            Recurrence recurrence = guess_columns(&search, arena, late, early);
            recurrence.arena = arena;
            if (recurrence.column_count)
                match_steps(&search, arena, &recurrence);
            if (recurrence.steps >= FEWEST_STEPS) {
                *budget -= pass->graph->nodes.count / 8; /* A taker clears arrays by id. */
                if (take(context, pass, &recurrence, !search.tried[late->id]))
                    return true;
                mark_tried(&search, &recurrence);
            }
            early = search.similar[early->id];
        }
    }
    return false;
}
