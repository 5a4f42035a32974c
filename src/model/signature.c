#include "model/signature.h"

#include "api/handles.h"
#include "base/integers.h"
#include "lower/operator.h"

#include <string.h>

const char *type_text(Arena *arena, const char *dtype, int rank, const int64_t *sizes,
                      const char *const *names) {
    Text text = {.arena = arena};
    text_add(&text, "%.32s[", dtype);
    for (int axis = 0; axis < rank; axis++) {
        text_add(&text, "%s", axis ? ", " : "");
        if (sizes[axis] == -1)
            text_add(&text, "%s", names && names[axis] ? names[axis] : "?");
        else
            text_add(&text, "%lld", (long long)sizes[axis]);
    }
    text_add(&text, "]");
    return text.chars;
}

balun_port port_of_input(Arena *arena, const Program *program, const Term *input) {
    const Term *shape = &program->terms.items[input->parts[0]];
    balun_port port = {input->name, dtype_name(dtype_named(input->word)), shape->count};
    bool plain = shape->kind == TERM_LIST && shape->count <= BALUN_MAX_RANK;
    for (int axis = 0; plain && axis < port.rank; axis++) {
        const Term *size = &program->terms.items[shape->parts[axis]];
        plain = size->kind == TERM_SIZE || (size->kind == TERM_INTEGER && size->integer >= 0);
        port.sizes[axis] = size->kind == TERM_SIZE ? -1 : size->integer;
        port.size_names[axis] = size->kind == TERM_SIZE ? size->name : NULL;
    }
    DEMAND(plain, "the shape of the input '%s' must list at most %d integers and named sizes",
           input->name, BALUN_MAX_RANK);
    port.text = type_text(arena, port.dtype, port.rank, port.sizes, port.size_names);
    return port;
}

static void place_weights(Arena *arena, StoredModel *model, Weights weights) {
    const Program *program = program_of(model->program);
    int *slot_of_term = NEW_ARRAY(arena, int, program->terms.count);
    for (int slot = 0; slot < model->slot_count; slot++)
        slot_of_term[program->inputs.items[slot]] = slot;
    for (int i = 0; i < program->updates.count; i++)
        model->slots[slot_of_term[program->updates.items[i].input]].updated = true;

    for (const Weight *weight = weights.items; weight < weights.items + weights.count; weight++) {
        const int term = program_find(program, weight->name);
        DEMAND(term >= 0 && program->terms.items[term].kind == TERM_INPUT &&
                   !model->slots[slot_of_term[term]].weight,
               "the weight '%.128s' is there twice, or is no input of the program", weight->name);
        const char *wanted = port_of_input(arena, program, &program->terms.items[term]).text;
        const char *found =
            type_text(arena, weight->type.dtype, weight->type.rank, weight->type.sizes, NULL);
        DEMAND(!strcmp(found, wanted), "the weight '%s' is %s, but the program takes %s",
               weight->name, found, wanted);
        model->slots[slot_of_term[term]].weight = weight;
    }
}

static int size_named(const balun_signature *signature, const char *name) {
    for (int i = 0; i < signature->size_count; i++)
        if (!strcmp(signature->sizes[i].name, name))
            return i;
    fail(BALUN_INVALID, "the size '%s' has no range", name);
}

static void describe_inputs(Arena *arena, StoredModel *model) {
    const Program *program = program_of(model->program);
    balun_signature *signature = &model->signature;
    LIST(balun_port) ports = {0};
    LIST(int) slots = {0};
    bool is_an_axis[MOST_SIZES] = {0};
    for (int i = 0; i < model->slot_count; i++) {
        Slot *slot = &model->slots[i];
        if (slot->weight)
            continue;
        balun_port port =
            port_of_input(arena, program, &program->terms.items[program->inputs.items[i]]);
        port.updated = slot->updated;
        for (int axis = 0; axis < port.rank; axis++) {
            if (port.size_names[axis]) {
                const int size = size_named(signature, port.size_names[axis]);
                slot->size_of_axis[axis] = (unsigned char)size;
                is_an_axis[size] = true;
            }
        }
        PUSH(arena, ports, port);
        PUSH(arena, slots, i);
    }
    for (int i = 0; i < signature->size_count; i++)
        DEMAND(is_an_axis[i], "the size '%.128s' has two ranges, or is no axis of an input",
               signature->sizes[i].name);
    signature->inputs = ports.items;
    signature->input_count = ports.count;
    model->slot_of_input = slots.items;
}

/* With each size up to `extra` above its least. */
static balun_status infer_outputs(const StoredModel *model, int64_t extra, balun_type *types) {
    const balun_signature *signature = &model->signature;
    int64_t values[MOST_SIZES];
    for (int i = 0; i < signature->size_count; i++) {
        const balun_range *range = &signature->sizes[i];
        values[i] = range->least + min_of(extra, range->most - range->least);
    }
    balun_binding bindings[MOST_SIZES];
    balun_options options = {0};
    bind_sizes(&options, signature, values, bindings);
    return balun_infer(model->program, &options, types);
}

/* An axis varies if it differs between the least sizes and far larger ones. */
static void describe_outputs(Arena *arena, StoredModel *model, Names names) {
    const int count = balun_program_output_count(model->program);
    DEMAND(names.count == count, "it names %d outputs, but the program has %d", names.count, count);
    balun_type *small = NEW_ARRAY(arena, balun_type, count), *large = small;
    pass_on(infer_outputs(model, 0, small));
    if (model->signature.size_count) {
        large = NEW_ARRAY(arena, balun_type, count);
        for (int64_t extra = 4095; infer_outputs(model, extra, large) && extra;)
            extra /= 4;
    }
    balun_port *ports = NEW_ARRAY(arena, balun_port, count);
    for (int i = 0; i < count; i++) {
        balun_port *port = &ports[i];
        *port = (balun_port){names.items[i], small[i].dtype, large[i].rank};
        for (int axis = 0; axis < port->rank; axis++)
            port->sizes[axis] =
                small[i].sizes[axis] == large[i].sizes[axis] ? small[i].sizes[axis] : -1;
        port->text = type_text(arena, port->dtype, port->rank, port->sizes, NULL);
    }
    model->signature.outputs = ports;
    model->signature.output_count = count;
}

void signature_fill(Arena *arena, StoredModel *model, Weights weights, Names output_names) {
    model->slot_count = balun_program_input_count(model->program);
    model->slots = NEW_ARRAY(arena, Slot, model->slot_count);
    place_weights(arena, model, weights);
    describe_inputs(arena, model);
    describe_outputs(arena, model, output_names);
}
