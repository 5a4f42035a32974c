/* The harness of the C tests. A case is a graph with values for its inputs:
 *
 *     static void test_sums(void) {
 *         Case *c = case_start("sum of %d", 37);
 *         Node *x = random_input(c, F32, SHAPE(5, 37));
 *         add_output(c, ir_reduce(c->graph, REDUCE_SUM, x, 1));
 *         check_on_device(c, &device, "reduce");
 *     }
 *
 *     int main(int argc, char **argv) { return RUN_TESTS(argc, argv, TEST(test_sums)); }
 *
 * A failure ends its test, and prints the case's name and graph. Arguments on the command line
 * select the tests whose names contain them, and --list prints the names. */
#ifndef BALUN_TESTS_HARNESS_H
#define BALUN_TESTS_HARNESS_H

#include "ir/inspect.h"
#include "ir/view.h"
#include "runtime/executable.h"

typedef struct Test {
    const char *name;
    void (*body)(void);
    void (*with)(void *row); /* In place of a body, for a test that is one row of a table. */
    const void *row;
} Test;

#define TEST(function)                                                                             \
    { #function, function }
#define RUN_TESTS(argc, argv, ...)                                                                 \
    run_tests(argc, argv, (Test[]){__VA_ARGS__}, COUNT_OF(((Test[]){__VA_ARGS__})))
int run_tests(int argc, char **argv, const Test *tests, int count);

/* Ends the test without a verdict. If all do so, the program exits with SKIPPED. */
_Noreturn void skip_test(const char *reason);
enum { SKIPPED = 77 };

#define EXPECT(condition)                                                                          \
    ((condition) ? (void)0                                                                         \
                 : fail(BALUN_INTERNAL, "%s:%d: expected %s", __FILE__, __LINE__, #condition))

/* A tensor in host memory. Its margins, and any gaps between its elements, hold POISON, which
 * reads as NaN. `data` has the alignment of its layout and no more. */
typedef struct Tensor {
    DType dtype;
    Shape shape;
    Layout layout;
    char *block, *data;
    size_t block_bytes;
} Tensor;

enum { POISON = 0xff, MARGIN_BYTES = 1024 };

typedef struct Case {
    const char *name;
    Arena *arena;
    Graph *graph;
    LIST(Tensor) inputs;
    uint64_t random;
    /* A float passes within tolerance * (|expected| + min(1, RMS)). 0 means that of its type:
     * 1e-4 for float32, 1e-2 for half types and 1e-10 for float64. */
    double tolerance;
    Session *session; /* To compile in, or null. */
} Case;

/* Releases the last case. The name seeds the random numbers. */
Case *case_start(const char *name_format, ...) PRINTF_LIKE(1);

double random_real(Case *c, double low, double high);
int64_t random_integer(Case *c, int64_t low, int64_t high); /* Both included. */

/* Dense, aligned to 64 bytes, with its axes in `order` from the outermost. */
Layout dense_layout(Shape shape);
Layout permuted_layout(Shape shape, Axes order);

/* Floats start in [-1, 1) and integers in [-9, 9]. */
Node *random_input(Case *c, DType dtype, Shape shape);
Node *strided_input(Case *c, DType dtype, Shape shape, Layout layout);
void fill_inputs(Case *c); /* Those that lowering a program has added to the graph. */
void fill_uniform(Case *c, const Node *input, double low, double high);
void set_element(Case *c, const Node *input, int64_t row_major_position, double value);

void add_output(Case *c, Node *node);
void add_strided_output(Case *c, Node *node, Layout layout);
void add_update(Case *c, const Node *input, Node *node);

/* What a run leaves behind: the outputs, then the inputs. */
typedef struct Outcome {
    Tensor *tensors;
    int count;
} Outcome;

Outcome outcome_before_run(Case *c); /* Poisoned outputs and copies of the inputs. */
Outcome outcome_of_interpreter(Case *c);
double tensor_element(const Tensor *tensor, int64_t row_major_position);

/* Integers and the places of NaN and Inf must be equal, floats close, and the poison intact. */
void expect_same_outcome(const Case *c, const Outcome *actual, const Outcome *expected);

/* Rewrites the graph, and expects the interpreter to give the same outcome as before. */
void check_rewrite(Case *c);

/* Of the live nodes. */
int count_nodes(const Case *c, NodeKind kind);
const Node *last_node(const Case *c, NodeKind kind);

bool has_note(const Case *c, const char *part);

/* Where kernels run. Without the three functions, its memory is the host's. */
typedef struct Device {
    Backend *(*backend)(Arena *arena);
    void *(*allocate)(Arena *arena, size_t bytes); /* Aligned to 256 bytes; the arena frees it. */
    void (*upload)(void *to, const void *from, size_t bytes);
    void (*download)(void *to, const void *from, size_t bytes); /* Waits for the kernels. */
} Device;

/* A CPU on which tensors of a few kilobytes run in bands, with up to three workers. */
Backend *cpu_with_tiny_caches(Arena *arena);

/* Compiles the graph as it is, without rewriting. Frozen inputs must have their values. */
Executable *compile_for_device(Case *c, const Device *device);

/* Runs on the null stream with a poisoned workspace, whose margins must stay intact. On the host,
 * a load past the end of an input is a segmentation fault. */
Outcome outcome_on_device(Case *c, const Device *device, const Executable *executable);

/* Whether some launch's variant contains `variant`. */
bool uses_variant(const Executable *executable, const char *variant);

/* Compiles, expects `variant` (unless NULL), runs, and compares with the interpreter. */
Executable *check_on_device(Case *c, const Device *device, const char *variant);

/* Calls `check` on each row of a table, with one session. Returns how many binaries they needed. */
int check_in_one_session(void (*check)(const void *row, Session *session), const void *rows,
                         size_t row_bytes, int count);
#define CHECK_IN_ONE_SESSION(check, rows)                                                          \
    check_in_one_session(check, rows, sizeof *(rows), COUNT_OF(rows))

#endif
