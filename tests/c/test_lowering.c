/* Calls every operator with arguments of the right kinds but arbitrary values. Each call must be
 * refused as the caller's mistake, or else give a graph that verifies. */
#include "harness.h"
#include "lower/operator.h"

#include <string.h>

enum { TRIALS = 400 };

#define PICK(c, ...)                                                                               \
    ((const char *[]){                                                                             \
        __VA_ARGS__})[random_integer(c, 0, COUNT_OF(((const char *[]){__VA_ARGS__})) - 1)]

/* Mostly small and alike, so that the arguments of a call often agree. */
static const char *some_integer(Case *c, const char *usual) {
    if (random_integer(c, 0, 3))
        return usual;
    return PICK(c, "0", "0", "1", "1", "2", "3", "-1", "-2", "7", "4194304", "1099511627776",
                "9223372036854775807", "-9223372036854775808");
}

static void add_integers(Case *c, Text *text, int64_t count, const char *usual) {
    text_add(text, "[");
    for (int i = 0; i < count; i++)
        text_add(text, "%s%s", i ? ", " : "", some_integer(c, usual));
    text_add(text, "]");
}

static void add_tensor(Case *c, Text *text, int64_t usual_rank, const char *usual_dtype) {
    const char *dtype =
        random_integer(c, 0, 3) ? usual_dtype : PICK(c, "bool", "u8", "i64", "bf16", "f64");
    const int64_t rank = random_integer(c, 0, 2) ? usual_rank : random_integer(c, 0, 3);
    text_add(text, "_to_copy(expand(x, [");
    for (int i = 0; i < rank; i++)
        text_add(text, "%s%s", i ? ", " : "", random_integer(c, 0, 2) ? "2" : some_integer(c, "2"));
    text_add(text, "]), dtype=\"%s\")", dtype);
}

static bool starts_with(const char *text, const char *start) {
    return !strncmp(text, start, strlen(start));
}

static void add_argument(Case *c, Text *text, const char *type, int64_t rank) {
    if (starts_with(type, "Tensor?[]")) {
        text_add(text, "[%s", PICK(c, "", "none, "));
        add_tensor(c, text, rank / 2, "i64");
        text_add(text, "%s]", PICK(c, "", ", arange(2)", ", none, arange(1)"));
    } else if (type[strcspn(type, "? ")] == '?' && random_integer(c, 0, 1)) {
        text_add(text, "none");
    } else if (starts_with(type, "Tensor[]")) {
        text_add(text, "[");
        add_tensor(c, text, rank, "f32");
        text_add(text, ", ");
        add_tensor(c, text, rank, "f32");
        text_add(text, "]");
    } else if (starts_with(type, "Tensor ind") || starts_with(type, "Tensor target")) {
        add_tensor(c, text, random_integer(c, rank > 0 ? rank - 1 : 0, rank), "i64");
    } else if (starts_with(type, "Tensor") ||
               (starts_with(type, "Operand") && random_integer(c, 0, 1))) {
        add_tensor(c, text, rank, "f32");
    } else if (starts_with(type, "int[]")) {
        add_integers(c, text, random_integer(c, 0, 1) ? 1 : random_integer(c, 0, 4),
                     PICK(c, "1", "2"));
    } else if (starts_with(type, "int")) {
        text_add(text, "%s", some_integer(c, PICK(c, "1", "2")));
    } else if (starts_with(type, "bool")) {
        text_add(text, "%s", PICK(c, "true", "false"));
    } else if (starts_with(type, "str")) {
        text_add(text, "\"%s\"", PICK(c, "f32", "f16", "i8", "bool", "tanh", "floor", "trunc"));
    } else {
        text_add(text, "%s", some_integer(c, PICK(c, "2", "0.5", "-1e300", "inf", "nan", "true")));
    }
}

static const char *some_call(Case *c, const Operator *row) {
    Text text = {.arena = c->arena};
    const int64_t rank = random_integer(c, 0, 9) ? random_integer(c, 0, 5) : MAX_RANK;
    text_add(&text, "balun 1\ninput x: f32[]\ny = %s(", row->name);
    for (const char *at = row->parameters; *at; at += strspn(at, ",* ")) {
        const char *name = strchr(at, ' ') + 1;
        text_add(&text, "%s%.*s=", at == row->parameters ? "" : ", ", (int)strcspn(name, "=,"),
                 name);
        add_argument(c, &text, at, rank);
        at += strcspn(at, ",");
    }
    text_add(&text, ")\n");
    return text.chars;
}

static bool compiles(Case *c, const char *call, const char *ending) {
    balun_program *program;
    balun_executable *executable = NULL;
    EXPECT(balun_program_parse(formatted(c->arena, "%s%s", call, ending), &program) == BALUN_OK);
    const balun_status status =
        balun_compile(program, &(balun_options){BALUN_REFERENCE}, &executable);
    balun_executable_free(executable);
    balun_program_free(program);
    if (status && status != BALUN_INVALID && status != BALUN_UNSUPPORTED)
        fail(BALUN_INTERNAL, "%s\n%s", balun_error_message(), call);
    return !status;
}

static void test_arbitrary_arguments(void) {
    for (const OperatorTable *table = operator_tables; table->title; table++) {
        for (const Operator *row = table->rows; row->name; row++) {
            Case *c = case_start("%s(%s)", row->name, row->parameters);
            for (int trial = 0; trial < TRIALS; trial++) {
                const char *call = some_call(c, row);
                if (!compiles(c, call, "") || compiles(c, call, "output y"))
                    continue;
                for (int item = 0;
                     compiles(c, call, formatted(c->arena, "output y.%d", item)) && item < 5;)
                    item++;
            }
        }
    }
}

int main(int argc, char **argv) {
    return RUN_TESTS(argc, argv, TEST(test_arbitrary_arguments));
}
