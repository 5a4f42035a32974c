/* The hooks of a loop kernel. */
#include "emit/hook.h"

/* One hook for each of `nodes`, and one in front of them that picks by number. */
static void emit_numbered_hooks(Emitter *emitter, const char *name, Node *const *nodes, int count,
                                const Frame *frame) {
    Arena *arena = emitter->schedule->plan->arena;
    Text parameters = {.arena = arena}, arguments = {.arena = arena};
    for (int i = 0; frame->coordinate[i].name; i++) {
        text_add(&parameters, "idx %s, ", frame->coordinate[i].name);
        text_add(&arguments, "%s, ", frame->coordinate[i].name);
    }
    for (int i = 0; i < count; i++)
        emit_load_hook(emitter, formatted(arena, "%s%d", name, i), nodes[i], frame);
    text_add(&emitter->hooks,
             "HOOK void %s(const Args *args, int which, %slanes_t live, float *result) {\n", name,
             text_string(&parameters));
    for (int i = 0; i < count; i++)
        text_add(&emitter->hooks, "    if (which == %d)\n        %s%d(args, %slive, result);\n", i,
                 name, i, text_string(&arguments));
    text_add(&emitter->hooks, "}\n\n");
}

static Trace *trace_cell(const Emitter *emitter, const Node *expression, int lanes) {
    /* The cell's nodes stand for registers, even those that equal a node with a place. */
    Arena *scratch = arena_scratch(emitter->schedule->plan->arena);
    return trace_load(scratch, NEW(scratch, Plan), expression, &(Frame){.lanes = lanes});
}

static void emit_stages(Emitter *emitter, const Cell *cell, int lanes) {
    Text *text = &emitter->hooks;
    int stages = 0;
    text_add(&emitter->constants, "#define STAGE_START(stage) (");
    text_add(text,
             "HOOK vf cell_operand(int stage, const vf *params) {\n"
             "    enum { HOOK_LANES = %d };\n",
             lanes);
    for (int gate = 0; gate < cell->gates; gate++) {
        if (gate && cell->operand[gate] == cell->operand[gate - 1])
            continue;
        const Trace *trace = trace_cell(emitter, cell->operand[gate], lanes);
        text_add(&emitter->constants, "(stage) == %d ? %d : ", stages, gate);
        text_add(text, "    if (stage == %d) {\n", stages++);
        print_values(text, trace, "        ", NULL, BY_LANE);
        text_add(text, "        return t%d;\n    }\n", trace->result->number);
    }
    text_add(&emitter->constants, "%d)\n", cell->gates);
    text_add(text, "    return params[0];\n}\n\n");
    emit_constant(emitter, "STAGES", stages);
}

static void emit_next(Emitter *emitter, const Cell *cell, int lanes) {
    Text *text = &emitter->hooks;
    Trace *trace = trace_cell(emitter, cell->next[0], lanes);
    const Value *next[MAX_STATES];
    for (int state = 0; state < cell->states; state++)
        next[state] = trace_scalar(trace, cell->next[state]);
    text_add(text,
             "HOOK void cell_next(const vf *params, vf *next) {\n"
             "    enum { HOOK_LANES = %d };\n",
             lanes);
    print_values(text, trace, "    ", NULL, BY_LANE);
    for (int state = 0; state < cell->states; state++)
        text_add(text, "    next[%d] = t%d;\n", state, next[state]->number);
    text_add(text, "}\n\n");
}

void emit_loop_weight_hook(Emitter *emitter, int lanes, bool along_k) {
    const Node *loop = emitter->kernel->root;
    const Cell *cell = loop->cell;
    const Frame frame = {{{"k", AXES(0)}, {"column", AXES(1)}}, .along = !along_k, .lanes = lanes};
    emit_numbered_hooks(emitter, "load_weight", loop->args + cell->states + cell->feeds,
                        cell->gates, &frame);
}

void emit_loop_hooks(Emitter *emitter, int lanes) {
    const Node *loop = emitter->kernel->root;
    const Cell *cell = loop->cell;
    emit_constant(emitter, "STATES", cell->states);
    emit_constant(emitter, "FEEDS", cell->feeds);

    const Frame initial = {{{"row", AXES(0)}, {"column", AXES(1)}}, .along = 1, .lanes = lanes};
    const Frame stepped = {
        {{"step", AXES(0)}, {"row", AXES(1)}, {"column", AXES(2)}}, .along = 2, .lanes = lanes};
    Node *const *feeds = loop->args + cell->states;
    emit_numbered_hooks(emitter, "load_initial", loop->args, cell->states, &initial);
    emit_numbered_hooks(emitter, "load_feed", feeds, cell->feeds, &stepped);

    emit_store_hook(emitter, "store_states", &stepped);
    text_add(&emitter->hooks,
             "HOOK void store(const Args *args, idx step, idx row, idx column, lanes_t live, "
             "const void *states) {\n    store_states(args, step, row, column, live");
    for (int state = 0; state < cell->states; state++)
        text_add(&emitter->hooks, ", (const float *)states + %d", state * lanes);
    text_add(&emitter->hooks, ");\n}\n\n");

    emit_stages(emitter, cell, lanes);
    emit_next(emitter, cell, lanes);
}
