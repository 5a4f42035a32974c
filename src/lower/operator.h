/* An operator is one row of a table: its ATen name, its parameters and the function that lowers
 * it. Overloads are rows with one name, and a call takes the first that its arguments fit. */
#ifndef BALUN_LOWER_OPERATOR_H
#define BALUN_LOWER_OPERATOR_H

#include "base/integers.h"
#include "base/text.h"
#include "ir/view.h"

/* With these limits no index arithmetic overflows. */
#define MAX_ELEMENTS (INT64_C(1) << 40)
enum { MAX_WINDOW = 1 << 22, MAX_PARAMETERS = 20 };

typedef enum ValueKind {
    VALUE_NONE,
    VALUE_BOOLEAN,
    VALUE_INTEGER,
    VALUE_REAL,
    VALUE_STRING,
    VALUE_TENSOR,
    VALUE_LIST,
} ValueKind;

/* What a term of the program comes to. */
typedef struct Value {
    ValueKind kind;
    Node *tensor;
    int64_t integer; /* Of a boolean too. */
    double real;     /* Of any number. */
    const char *string;
    int count;
    const struct Value *items;
    const char *keyword; /* Set on a keyword argument. */
} Value;

typedef struct Operator Operator;

typedef struct Call {
    Graph *graph;
    const balun_options *options;
    const Operator *row;
    int count;
    Value arg[MAX_PARAMETERS];    /* One for each parameter, with defaults filled in. */
    bool operand[MAX_PARAMETERS]; /* Whether that parameter is a Tensor or an Operand. */
} Call;

/* One element of a pointwise operator. `x` has a node for each parameter, all of one shape and
 * type, or null where the argument is none or a string. */
typedef Node *Formula(const Call *call, Node *const *x);

struct Operator {
    const char *name;
    /* As in ATen: "Tensor self, int[]? dim=none, *, bool keepdim=false". The types are Tensor,
     * Number, Operand (either), int, bool and str. One int serves as an int[] of one,
     * and the items of a Tensor?[] may be none. */
    const char *parameters;
    Value (*lower)(const Call *call);
    int variant; /* For the function to read: an Op, a Reducer, a rank... */
    int flags;
    Formula *formula;
};

/* Each ends with a null name. */
extern const Operator pointwise_operators[], function_operators[], recurrent_operators[],
    rnn_operators[], gradient_operators[], pool_gradient_operators[], activation_operators[],
    view_operators[], assembly_operators[], fill_operators[], reduction_operators[],
    norm_operators[], matmul_operators[], convolution_operators[], pool_operators[],
    index_operators[], scatter_operators[], loss_operators[], attention_operators[],
    transformer_operators[];

typedef struct OperatorTable {
    const char *title; /* In docs/operators.md. */
    const Operator *rows;
} OperatorTable;

extern const OperatorTable operator_tables[]; /* All of those, then one with no title. */

/* Finds the row and fills in the rest of `call`. */
void call_bind(Call *call, const char *name, const Value *arguments, int count);

/* Lowers another operator, for a row that is made of it. */
Value apply_operator(const Call *caller, const char *name, const Value *arguments, int count);

/* The one tensor that it gives. */
#define APPLY(call, name, ...)                                                                     \
    apply_operator(call, name, (Value[]){__VA_ARGS__}, COUNT_OF(((Value[]){__VA_ARGS__}))).tensor

/* The _foreach_ operators have no rows, since each stands for another operator's. */
bool is_foreach(const char *name);
Value lower_foreach(const Call *caller, const char *name, const Value *arguments, int count);

/* ---- Values, and checks that fail as invalid. ---- */

#define DEMAND(condition, ...) ((condition) ? (void)0 : fail(BALUN_INVALID, __VA_ARGS__))

static inline Value tensor_value(Node *node) {
    return (Value){VALUE_TENSOR, .tensor = node};
}

static inline Value integer_value(int64_t integer) {
    return (Value){VALUE_INTEGER, .integer = integer, .real = (double)integer};
}

static inline Value real_value(double real) {
    return (Value){VALUE_REAL, .real = real};
}

Value tensors_value(Graph *graph, Node *const *nodes, int count);

/* "f32[2, 3]", "1.5", "[1, 2]" */
void value_print(const Value *value, Text *text);
const char *shape_text(Graph *graph, const Shape *shape);

DType dtype_named(const char *name);
DType dtype_or(const Value *name, DType otherwise);

void check_shape(const Shape *shape);
Shape shape_from(const Value *list);
void demand_shape(Graph *graph, const char *what, const Node *x, Shape shape);
void demand_float(const Node *x);
void demand_same_dtype(const Node *a, const Node *b);

/* Negative axes count from the end. As in PyTorch, a scalar has the axes 0 and -1. */
int axis_from(int64_t axis, int rank);
Axes axes_from(const Value *list, int rank); /* In the order given, without repeats. */

/* ---- Types and shapes of results. ---- */

/* PyTorch's promotion: tensors outrank scalar tensors, which outrank numbers, within a category. */
DType result_dtype(const Value *operands, int count);
Shape broadcast_shapes(Graph *graph, Shape a, Shape b);

/* Half types compute in float32. */
static inline DType compute_dtype(DType dtype) {
    return dtype == F16 || dtype == BF16 ? F32 : dtype;
}

/* ---- Building blocks. ---- */

/* A tensor or a number, cast and broadcast. */
Node *operand_as(Graph *graph, const Value *operand, DType dtype, Shape shape);

/* `x` in the type that sums of it accumulate in. */
static inline Node *widened(Graph *graph, Node *x) {
    return ir_cast(graph, x, dtype_in_registers(x->dtype));
}

Node *with_axis(Graph *graph, Node *x, int axis); /* Inserts an axis of extent 1. */
Node *at_least_1d(Graph *graph, Node *x);
Node *merge_with_next(Graph *graph, Node *x, int axis);
Node *repeat_each(Graph *graph, Node *x, int axis, int64_t times); /* a b -> a a b b */
Node *positions(Graph *graph, Shape shape, int axis);              /* Each element's index. */

/* The identity on `rank` axes, to be edited into a view. */
void identity_index(Affine *index, int rank);

/* Reduces `axes`, which are dropped. A tuple if the reducer has two results. */
Node *reduce_axes(Graph *graph, Reducer reducer, Node *x, Axes axes);

typedef struct Moments {
    Node *mean, *variance; /* The variance is F64. */
} Moments;

Moments moments_over(Graph *graph, Node *x, Axes axes);

/* Spreads what is left of a reduction over `axes` back over `shape`. */
Node *unreduce(Graph *graph, Node *reduced, Shape shape, Axes axes);
Node *keep_axes(Graph *graph, Node *reduced, Shape shape, Axes axes); /* With extent 1. */

/* Lowers a row that has a formula, or else the Op in `variant`. */
Value lower_pointwise(const Call *call);

enum {
    TO_FLOAT = 1,   /* Integers and bools become float32. */
    FLOAT_ONLY = 2, /* Integers and bools are refused. */
    NO_BOOL = 4,    /* Bools are refused. */
    TO_BOOL = 8,    /* The operands are taken as true or false. */
    EXACT = 16,     /* Half types are not widened, so a number is rounded to them. */
};

#endif
