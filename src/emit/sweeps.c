/* The hooks of a kernel of several passes.
 *
 * Each sweep is traced whole, from memory. Values that are equal in two sweeps are then found by
 * numbering, and the later sweep takes the outermost of them from `held` and drops all behind them.
 * So a softmax holds x for its second sweep, and exp(x - max) in the same slot for its third. */
#include "base/integers.h"
#include "emit/hook.h"

#include <string.h>

enum { MOST_SWEEPS = 2 * MOST_PASSES, MOST_HELD = 2, GATHER_COST = 8, COST_LIMIT = 1000 };

/* What equal values of different sweeps have in common. */
typedef struct Identity {
    int64_t key[5];
    int cost;           /* Of making it again. 0 unless it comes from a tensor of the full size. */
    int sweep;          /* The latest to have it, */
    const Value *value; /* as this value. */
    int slot;           /* Where that sweep took it from, or -1. */
} Identity;

typedef struct Sweep {
    const char *kind; /* As kernels/sweeps.h names it. */
    const RowPass *pass;
    bool ends_pass;
    Trace *trace;
    Identity **identity;        /* By value number. */
    bool *needed;               /* By value number. */
    int reads, writes, carries; /* A bit for each slot. It carries what a later sweep will read. */
} Sweep;

typedef struct Sweeper {
    Arena *arena;
    const Kernel *kernel;
    Holding holding;
    bool along; /* Whether all lanes are in one row. */
    int count, held;
    Sweep sweep[MOST_SWEEPS];
    LIST(Identity *) identities;
} Sweeper;

static void add_sweep(Sweeper *sweeper, const char *kind, const RowPass *pass, bool ends_pass) {
    sweeper->sweep[sweeper->count++] = (Sweep){kind, pass, ends_pass};
}

static void list_sweeps(Sweeper *sweeper) {
    static const char *const kinds[REDUCER_COUNT][2] = {
        [REDUCE_SUM] = {"SUM"},
        [REDUCE_MAX] = {"MAX"},
        [REDUCE_MIN] = {"MIN"},
        [REDUCE_MOMENTS] = {"MEAN", "DEVIATIONS"},
        [REDUCE_EXP_SUM] = {"PEAK", "EXPONENTIALS"},
    };
    for (int i = 0; i < sweeper->kernel->passes.count; i++) {
        const RowPass *pass = &sweeper->kernel->passes.items[i];
        const Node *root = pass->kernel->root;
        if (root->kind != NODE_REDUCE)
            add_sweep(sweeper, "STORE", pass, false);
        for (int half = 0; root->kind == NODE_REDUCE && half < node_results(root); half++)
            add_sweep(sweeper, kinds[root->reducer][half], pass, half + 1 == node_results(root));
    }
}

/* The centre of an exp_sum is its first result, which later passes know as a node. */
static int64_t known_key(const Sweeper *sweeper, const Sweep *sweep, int position) {
    if (position == ZOOM) /* It is only ever used beside its pass's centre. */
        return INT64_MIN;
    if (position == CENTRE)
        return -1 - sweep->pass->kernel->root->id;
    const Node *node = sweeper->kernel->known.items[position];
    const bool is_peak =
        node->kind == NODE_RESULT && !node->index && node->args[0]->reducer == REDUCE_EXP_SUM;
    return is_peak ? -1 - node->args[0]->id : node->id;
}

static int cost_of_load(const Sweeper *sweeper, const Access *access) {
    if (!access->place || node_elements(access->node) < node_elements(sweeper->kernel->root))
        return 0;
    const bool dense =
        index_is_regular(access->index) && magnitude(index_lane_step(access->index)) <= 1;
    return dense ? 1 : GATHER_COST;
}

/* Bounds belong to one trace, so what lies within them equals nothing in another. */
static Identity *identify(Sweeper *sweeper, const Sweep *sweep, const Value *value) {
    Identity identity = {{value->kind * DTYPE_COUNT + value->dtype}, .slot = -1};
    int64_t *key = identity.key;
    if (value->kind == VALUE_OP) {
        key[1] = value->op;
        for (int i = 0; i < op_info(value->op)->arity; i++) {
            const Identity *arg = sweep->identity[value->args[i]->number];
            key[2 + i] = (intptr_t)arg;
            identity.cost += arg->cost;
        }
        if (identity.cost)
            identity.cost = (int)min_of(identity.cost + op_info(value->op)->cost, COST_LIMIT);
    } else if (value->kind == VALUE_LOADED) {
        key[1] = (intptr_t)value->access->place;
        key[2] = (intptr_t)value->access->index;
        key[3] = (intptr_t)value->access->bound;
        identity.cost = cost_of_load(sweeper, value->access);
    } else if (value->kind == VALUE_KNOWN) {
        key[1] = known_key(sweeper, sweep, value->position);
    } else {
        key[1] = value->constant.integer;
        key[2] = (intptr_t)value->bound;
    }
    for (int i = 0; i < sweeper->identities.count; i++)
        if (!memcmp(sweeper->identities.items[i]->key, key, sizeof identity.key))
            return sweeper->identities.items[i];
    PUSH(sweeper->arena, sweeper->identities,
         arena_copy(sweeper->arena, &identity, sizeof identity));
    return sweeper->identities.items[sweeper->identities.count - 1];
}

static const char *held_array(const Sweeper *sweeper, int slot) {
    return formatted(sweeper->arena, "held + %d * HOOK_LANES", slot);
}

static const char *known_array(Arena *arena, int position) {
    if (position < 0)
        return position == CENTRE ? "known->centre" : "known->zoom";
    return formatted(arena, "known->result%d", position);
}

static void take_from_array(Value *value, const char *array, bool one_for_all) {
    *value = (Value){.number = value->number,
                     .kind = one_for_all ? VALUE_IN_FIRST_LANE : VALUE_IN_ARRAY,
                     .dtype = value->dtype,
                     .array = array};
}

/* Finds a slot that can carry a value from the last sweep that had it to this one, or -1. */
static int claim_slot(Sweeper *sweeper, const Identity *identity, int to) {
    for (int i = 0; i < sweeper->holding.most; i++) {
        const int slot = ((int)max_of(identity->slot, 0) + i) % sweeper->holding.most;
        int taken = 0;
        for (int at = identity->sweep; at < to; at++)
            taken |= sweeper->sweep[at].carries;
        if (taken >> slot & 1)
            continue;
        for (int at = identity->sweep; at < to; at++)
            sweeper->sweep[at].carries |= 1 << slot;
        if (slot != identity->slot) {
            Sweep *from = &sweeper->sweep[identity->sweep];
            from->writes |= 1 << slot;
            PUSH(sweeper->arena, from->trace->returns,
                 (Return){held_array(sweeper, slot), identity->value});
        }
        sweeper->held = (int)max_of(sweeper->held, slot + 1);
        return slot;
    }
    return -1;
}

static void need(Sweeper *sweeper, int at, const Value *wanted) {
    Sweep *sweep = &sweeper->sweep[at];
    if (!wanted || sweep->needed[wanted->number])
        return;
    sweep->needed[wanted->number] = true;
    Value *value = sweep->trace->values.items[wanted->number];
    Identity *identity = sweep->identity[value->number];
    const bool worth_holding = identity->value && identity->cost >= sweeper->holding.least_cost &&
                               dtype_in_registers(value->dtype) == F32;
    if (identity->sweep < at)
        identity->slot = worth_holding ? claim_slot(sweeper, identity, at) : -1;
    identity->sweep = at;
    identity->value = value;
    if (identity->slot >= 0) {
        take_from_array(value, held_array(sweeper, identity->slot), false);
        sweep->reads |= 1 << identity->slot;
    } else if (value->kind == VALUE_KNOWN) {
        take_from_array(value, known_array(sweeper->arena, value->position), sweeper->along);
    }
    for (int i = 0; i < COUNT_OF(value->args); i++)
        need(sweeper, at, value->args[i]);
}

/* Has a sweep take what it can from `held`, and drops the loads that this makes needless. */
static void prune(Sweeper *sweeper, int at) {
    Sweep *sweep = &sweeper->sweep[at];
    Trace *trace = sweep->trace;
    const int values = trace->values.count, accesses = trace->accesses.count;
    sweep->identity = NEW_ARRAY(sweeper->arena, Identity *, values);
    sweep->needed = NEW_ARRAY(sweeper->arena, bool, values);
    for (int i = 0; i < values; i++)
        sweep->identity[i] = identify(sweeper, sweep, trace->values.items[i]);
    need(sweeper, at, trace->result);
    for (int i = 0; i < accesses; i++)
        need(sweeper, at, trace->accesses.items[i]->stored);
    for (int i = 0; i < trace->picks.count; i++)
        need(sweeper, at, trace->picks.items[i].value);

    bool *loaded = NEW_ARRAY(sweeper->arena, bool, accesses);
    for (int i = 0; i < values; i++)
        if (sweep->needed[i] && trace->values.items[i]->kind == VALUE_LOADED)
            loaded[trace->values.items[i]->access->number] = true;
    trace->accesses.count = 0;
    for (int i = 0; i < accesses; i++)
        if (loaded[i] || trace->accesses.items[i]->stored)
            trace->accesses.items[trace->accesses.count++] = trace->accesses.items[i];
}

static void print_finish(Emitter *emitter, const Sweeper *sweeper, int at, const Frame *frame) {
    const bool across_rows = sweeper->along && emitter->has_vectors;
    const Frame rows = {{frame->coordinate[0], frame->coordinate[1]},
                        .along = across_rows ? 0 : 1,
                        .lanes = frame->lanes,
                        .unaligned = across_rows};
    Trace *trace = trace_finish(sweeper->arena, emitter->schedule->plan, sweeper->kernel,
                                sweeper->sweep[at].pass, &rows);
    for (int i = 0; i < trace->values.count; i++) {
        Value *value = trace->values.items[i];
        if (value->kind == VALUE_KNOWN)
            take_from_array(value, known_array(sweeper->arena, value->position), false);
        if (value->kind == VALUE_ARGUMENT && value->dtype == F64)
            take_from_array(value, "variance", false);
    }
    for (int i = 0; i < trace->returns.count; i++)
        trace->returns.items[i].array = known_array(sweeper->arena, trace->returns.items[i].known);
    trace->stores_if = "writes";
    print_hook(emitter, formatted(sweeper->arena, "finish%d", at), &rows,
               ", bool writes, const float *value0, const float *value1, "
               "const double *variance, Known *known",
               trace);
}

static void print_known(Emitter *emitter, const Frame *frame) {
    Text *text = &emitter->hooks;
    text_add(text, "typedef struct Known {\n    float centre[%d], zoom[%d], inverse_zoom[%d];\n",
             frame->lanes, frame->lanes, frame->lanes);
    for (int i = 0; i < emitter->kernel->known.count; i++)
        text_add(text, "    %s result%d[%d];\n",
                 scalar_type(emitter->kernel->known.items[i]->dtype), i, frame->lanes);
    text_add(text, "} Known;\n\n");
    if (!emitter->has_vectors)
        return;
    text_add(text, "HOOK void take_known(Known *one, const Known *all, idx lane) {\n"
                   "    one->centre[0] = all->centre[lane], one->zoom[0] = all->zoom[lane];\n");
    for (int i = 0; i < emitter->kernel->known.count; i++)
        text_add(text, "    one->result%d[0] = all->result%d[lane];\n", i, i);
    text_add(text, "}\n\n");
}

static void print_sweep_list(Emitter *emitter, const Sweeper *sweeper) {
    Text *text = &emitter->hooks;
    text_add(text, "#define EACH_SWEEP(DO)");
    for (int at = 0; at < sweeper->count; at++) {
        const Sweep *sweep = &sweeper->sweep[at];
        text_add(text, " DO(%d, SWEEP_%s, %d, %d)", at, sweep->kind, sweep->reads, sweep->writes);
    }
    text_add(text, "\n\n");
}

int emit_sweep_hooks(Emitter *emitter, const Frame *frame, Holding holding) {
    const Plan *plan = emitter->schedule->plan;
    REQUIRE(holding.most <= MOST_HELD && holding.least_cost > 0);
    Sweeper sweeper = {.arena = arena_scratch(plan->arena),
                       .kernel = emitter->kernel,
                       .holding = holding,
                       .along = frame->along != 1};
    list_sweeps(&sweeper);
    for (int at = 0; at < sweeper.count; at++) {
        Sweep *sweep = &sweeper.sweep[at];
        const bool centred = at && sweep[-1].pass == sweep->pass;
        sweep->trace = trace_sweep(sweeper.arena, plan, sweeper.kernel, sweep->pass, frame,
                                   at ? sweep[-1].trace : NULL, centred);
        prune(&sweeper, at);
    }

    print_known(emitter, frame);
    for (int at = 0; at < sweeper.count; at++) {
        print_hook(emitter, formatted(sweeper.arena, "sweep%d", at), frame,
                   ", const Known *known, float *held, float *result", sweeper.sweep[at].trace);
        if (sweeper.sweep[at].ends_pass)
            print_finish(emitter, &sweeper, at, frame);
        else
            text_add(&emitter->hooks, "#define finish%d(...) (void)0\n\n", at);
    }
    print_sweep_list(emitter, &sweeper);
    emit_constant(emitter, "SWEEPS", sweeper.count);
    emit_constant(emitter, "HELD", sweeper.held);
    return sweeper.held;
}
