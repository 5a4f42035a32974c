/* Builds relu(x @ w + b) for any batch size, compiles it for a batch of 2, and runs it. */
#include <balun.h>

#include <stdio.h>
#include <stdlib.h>

enum { BATCH = 2, FEATURES = 3, UNITS = 2 };

static void check(balun_status status) {
    if (status != BALUN_OK) {
        fprintf(stderr, "error: %s\n", balun_error_message());
        exit(EXIT_FAILURE);
    }
}

static balun_program *build_layer(void) {
    balun_program *p;
    check(balun_program_create(&p));
    const balun_value batch = balun_size(p, "batch");
    const balun_value features = balun_integer(p, FEATURES), units = balun_integer(p, UNITS);
    const balun_value x =
        balun_input(p, "x", "f32", balun_list(p, (balun_value[]){batch, features}, 2));
    const balun_value w =
        balun_input(p, "w", "f32", balun_list(p, (balun_value[]){features, units}, 2));
    const balun_value b = balun_input(p, "b", "f32", balun_list(p, &units, 1));
    const balun_value linear = balun_call(p, "addmm", (balun_value[]){b, x, w}, 3);
    check(balun_output(p, balun_call(p, "relu", &linear, 1))); /* Reports any failure above. */
    return p;
}

int main(void) {
    balun_program *program = build_layer();
    const char *text;
    check(balun_program_print(program, &text));
    printf("%s\n", text);

    const balun_options options = {.sizes = &(balun_binding){"batch", BATCH}, .size_count = 1};
    balun_executable *executable;
    check(balun_compile(program, &options, &executable));
    balun_program_free(program);

    float x[BATCH][FEATURES] = {{1, 2, 3}, {-4, 5, -6}};
    float w[FEATURES][UNITS] = {{1, 0}, {0, 1}, {1, 1}};
    float b[UNITS] = {0.5F, 2};
    float y[BATCH][UNITS];
    const size_t workspace_bytes = balun_describe(executable)->workspace_bytes;
    const balun_buffers buffers = {
        .inputs = (void *[]){x, w, b},
        .input_count = 3,
        .outputs = (void *[]){y},
        .output_count = 1,
        .workspace = malloc(workspace_bytes),
        .workspace_bytes = workspace_bytes,
    };
    check(balun_run(executable, &buffers));
    printf("y = [[%g, %g], [%g, %g]]\n", y[0][0], y[0][1], y[1][0], y[1][1]);

    free(buffers.workspace);
    balun_executable_free(executable);
    return EXIT_SUCCESS;
}
