/* Matches a call's arguments to the parameters of a row. */
#include "lower/operator.h"
#include "program/program.h"

#include <string.h>

const OperatorTable operator_tables[] = {
    {"Views, copies and sizes", view_operators},
    {"Matrix products", matmul_operators},
    {"Pointwise", pointwise_operators},
    {"Elementary functions", function_operators},
    {"Activations", activation_operators},
    {"Joins, pads and repeats", assembly_operators},
    {"Convolutions", convolution_operators},
    {"Normalisations", norm_operators},
    {"Reductions and scans", reduction_operators},
    {"Pools", pool_operators},
    {"Fills", fill_operators},
    {"Reads through indices", index_operators},
    {"Writes through indices", scatter_operators},
    {"Losses", loss_operators},
    {"Attention", attention_operators},
    {"Transformer layers", transformer_operators},
    {"Gradients of pools", pool_gradient_operators},
    {"Other gradients", gradient_operators},
    {"Recurrent layers", rnn_operators},
    {"Recurrent cells", recurrent_operators},
    {0},
};

typedef struct Parameter {
    char type[16], name[32], fallback[16];
    bool list, optional_items, optional, keyword_only;
} Parameter;

static const char *copy_until(const char *at, const char *stops, char *copy, size_t capacity) {
    const size_t length = strcspn(at, stops);
    REQUIRE(length < capacity);
    memcpy(copy, at, length);
    copy[length] = '\0';
    return at + length;
}

/* Reads "int[]? dim=none, " and returns what follows. `keyword_only` carries over. */
static const char *read_parameter(const char *at, Parameter *parameter) {
    if (*at == '*') {
        parameter->keyword_only = true;
        at += strlen("*, ");
    }
    at = copy_until(at, "[? ", parameter->type, sizeof parameter->type);
    parameter->optional_items = !strncmp(at, "?[", 2);
    at += parameter->optional_items;
    parameter->list = *at == '[';
    at += parameter->list ? strlen("[]") : 0;
    parameter->optional = *at == '?';
    at += strspn(at, "? ");
    at = copy_until(at, "=,", parameter->name, sizeof parameter->name);
    at = copy_until(at + (*at == '='), ",", parameter->fallback, sizeof parameter->fallback);
    return at + strspn(at, ", ");
}

static Value default_value(const char *text) {
    if (!strcmp(text, "none"))
        return (Value){VALUE_NONE};
    if (!strcmp(text, "[]"))
        return (Value){VALUE_LIST};
    if (!strcmp(text, "true") || !strcmp(text, "false"))
        return (Value){VALUE_BOOLEAN, .integer = *text == 't', .real = *text == 't'};
    const double real = real_parse(text, NULL);
    return strchr(text, '.') ? (Value){VALUE_REAL, .real = real} : integer_value((int64_t)real);
}

static bool has_type(const Value *value, const char *type) {
    const bool number = !strcmp(type, "Number") || !strcmp(type, "Operand");
    switch (value->kind) {
    case VALUE_BOOLEAN: return number || !strcmp(type, "bool");
    case VALUE_INTEGER: return number || !strcmp(type, "int");
    case VALUE_REAL: return number;
    case VALUE_STRING: return !strcmp(type, "str");
    case VALUE_TENSOR: return !strcmp(type, "Tensor") || !strcmp(type, "Operand");
    default: return false;
    }
}

static bool fits(Arena *arena, Value *value, const Parameter *parameter) {
    if (value->kind == VALUE_NONE)
        return parameter->optional;
    if (!parameter->list)
        return has_type(value, parameter->type);
    if (value->kind == VALUE_INTEGER)
        *value = (Value){VALUE_LIST, .count = 1, .items = arena_copy(arena, value, sizeof *value)};
    for (int i = 0; i < value->count; i++)
        if (value->items[i].kind == VALUE_NONE ? !parameter->optional_items
                                               : !has_type(&value->items[i], parameter->type))
            return false;
    return value->kind == VALUE_LIST;
}

static bool bind_row(Call *call, const Operator *row, const Value *arguments, int count) {
    Parameter parameter = {0};
    int used = 0;
    *call = (Call){call->graph, call->options, row};
    for (const char *at = row->parameters; *at; call->count++) {
        const int position = call->count;
        REQUIRE(position < MAX_PARAMETERS);
        at = read_parameter(at, &parameter);
        const Value *given = NULL;
        for (int i = 0; i < count; i++)
            if (arguments[i].keyword ? !strcmp(arguments[i].keyword, parameter.name)
                                     : i == position && !parameter.keyword_only)
                given = &arguments[i];
        if (!given && !*parameter.fallback)
            return false;
        used += given != NULL;
        call->arg[position] = given ? *given : default_value(parameter.fallback);
        call->operand[position] =
            !strcmp(parameter.type, "Tensor") || !strcmp(parameter.type, "Operand");
        if (!fits(call->graph->arena, &call->arg[position], &parameter))
            return false;
    }
    return used == count;
}

void call_bind(Call *call, const char *name, const Value *arguments, int count) {
    Text forms = {.arena = call->graph->arena};
    for (const OperatorTable *table = operator_tables; table->title; table++) {
        for (const Operator *row = table->rows; row->name; row++) {
            if (*row->name != *name || strcmp(row->name, name) != 0)
                continue;
            if (bind_row(call, row, arguments, count))
                return;
            text_add(&forms, "%s(%s)", forms.length ? " or " : "", row->parameters);
        }
    }
    if (!forms.length)
        fail(BALUN_UNSUPPORTED, "Balun has no lowering for this operator");
    fail(BALUN_INVALID, "the arguments must be %s", forms.chars);
}

Value apply_operator(const Call *caller, const char *name, const Value *arguments, int count) {
    Call call = {caller->graph, caller->options};
    call_bind(&call, name, arguments, count);
    return call.row->lower(&call);
}
