/* Balun: build or load a tensor program, compile it, and run it on your own buffers.
 * docs/c-api.md is the manual, and examples/mlp.c a whole program. */
#ifndef BALUN_H
#define BALUN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define BALUN_API __attribute__((visibility("default")))

typedef enum balun_status {
    BALUN_OK,
    BALUN_INVALID,     /* A bad argument or program. */
    BALUN_UNSUPPORTED, /* A valid program that Balun cannot compile. */
    BALUN_NO_MEMORY,
    BALUN_TOOLCHAIN,    /* The C compiler or NVRTC is missing or failed. */
    BALUN_DEVICE,       /* The GPU or its driver is missing or failed. */
    BALUN_INTERNAL,     /* A bug in Balun. */
    BALUN_OUT_OF_RANGE, /* A tensor of indices holds one that is outside its axis. */
    BALUN_INTERRUPTED,  /* See balun_set_interrupt. */
} balun_status;

/* Why the latest failing call on this thread failed, and what to do about it. */
BALUN_API const char *balun_error_message(void);

/* While this thread compiles, it calls `is_wanted` some twenty times a second, and on true kills
 * its compilers and gives up. Null, the default, never does. */
BALUN_API void balun_set_interrupt(bool (*is_wanted)(void *context), void *context);

/* ---- Programs: operators under their ATen names, on tensors whose sizes may have names. ---- */

typedef struct balun_program balun_program;

BALUN_API balun_status balun_program_create(balun_program **program);
BALUN_API balun_status balun_program_parse(const char *text, balun_program **program);
BALUN_API void balun_program_free(balun_program *program);

/* The text form, which lasts until the program is freed or printed again. */
BALUN_API balun_status balun_program_print(balun_program *program, const char **text);

/* Both are 0 for a null program. */
BALUN_API int balun_program_input_count(const balun_program *program);
BALUN_API int balun_program_output_count(const balun_program *program);

/* A tensor, number, string or list in one program. A builder call that fails returns
 * BALUN_NO_VALUE and spoils the program: every later call on it reports that first failure, so
 * checking balun_output or balun_compile is enough. */
typedef int32_t balun_value;
enum { BALUN_NO_VALUE = -1 };

BALUN_API balun_value balun_none(balun_program *program);
BALUN_API balun_value balun_boolean(balun_program *program, bool value);
BALUN_API balun_value balun_integer(balun_program *program, int64_t value);
BALUN_API balun_value balun_real(balun_program *program, double value);
BALUN_API balun_value balun_string(balun_program *program, const char *value);
BALUN_API balun_value balun_list(balun_program *program, const balun_value *items, int count);

/* An integer that balun_compile is given by name. */
BALUN_API balun_value balun_size(balun_program *program, const char *name);

/* `sign` is one of + - * / %. Division rounds down, and a remainder has the divisor's sign. */
BALUN_API balun_value balun_arithmetic(balun_program *program, balun_value left, char sign,
                                       balun_value right);

/* `dtype` is bool, u8, i8, i16, i32, i64, f16, bf16, f32 or f64; `shape` a list of integers. */
BALUN_API balun_value balun_input(balun_program *program, const char *name, const char *dtype,
                                  balun_value shape);

/* An operator's result. Arguments made by balun_keyword follow the positional ones. */
BALUN_API balun_value balun_call(balun_program *program, const char *name,
                                 const balun_value *arguments, int count);
BALUN_API balun_value balun_keyword(balun_program *program, const char *name, balun_value value);

/* One result of an operator that has several. */
BALUN_API balun_value balun_item(balun_program *program, balun_value results, int index);

BALUN_API balun_status balun_output(balun_program *program, balun_value tensor);

/* Has each run overwrite an input. Every operator reads the contents from before the run. */
BALUN_API balun_status balun_update(balun_program *program, balun_value input, balun_value tensor);

/* ---- Compiling, for one set of sizes and layouts. ---- */

typedef enum balun_device {
    BALUN_CPU,
    BALUN_CUDA,
    BALUN_REFERENCE, /* The slow interpreter, on host memory: no rewrites and no compiler. */
} balun_device;

typedef struct balun_binding {
    const char *name;
    int64_t value;
} balun_binding;

typedef struct balun_layout {
    const int64_t *strides; /* In elements, one per axis. Null means row-major. */
    /* Bytes that every run's pointer is a multiple of. 0: one element, or for a CPU's input, 1. */
    int alignment;
} balun_layout;

/* What compiles for one device share: their kernels, and what they prepare from frozen inputs.
 * Threads may share one. It can be freed before the executables that were compiled in it. */
typedef struct balun_session balun_session;

BALUN_API balun_status balun_session_create(balun_session **session);
BALUN_API void balun_session_free(balun_session *session);

/* All zeros is a valid choice: the CPU, row-major tensors and full precision. */
typedef struct balun_options {
    balun_device device;
    int device_index;
    const balun_binding *sizes;
    int size_count;
    const balun_layout *inputs, *outputs; /* Null, or one for each. */
    bool tf32_matmul, tf32_convolution;   /* Whether CUDA may round float32 operands to TF32. */
    bool report_sources;                  /* Adds the program, the IR and kernel sources. */
    balun_session *session;               /* May be null. */
    bool sizes_vary; /* Has the session make kernels that serve many sizes, and not one alone. */
    /* Null, or for each input: null, or its address if its contents will stay as they are for as
     * long as the session lasts. Work on those alone, such as packing, is then done just once. */
    const void *const *frozen;
} balun_options;

enum { BALUN_MAX_RANK = 12 };

typedef struct balun_type {
    const char *dtype;
    int rank;
    int64_t sizes[BALUN_MAX_RANK];
    int64_t bytes; /* From the first element to the end of the last, in its layout. */
} balun_type;

/* Checks the program as balun_compile would, needing no compiler or device, and describes each
 * output. `outputs` may be null. Here and below, null options are all zeros. */
BALUN_API balun_status balun_infer(const balun_program *program, const balun_options *options,
                                   balun_type *outputs);

/* Immutable, and independent of its program. */
typedef struct balun_executable balun_executable;

BALUN_API balun_status balun_compile(const balun_program *program, const balun_options *options,
                                     balun_executable **executable);
BALUN_API void balun_executable_free(balun_executable *executable);

/* Tells the options' session of sizes like those to come, compiling nothing. The kernels that it
 * then compiles serve these too. */
BALUN_API balun_status balun_expect(const balun_program *program, const balun_options *options);

typedef struct balun_description {
    int input_count, output_count, kernel_count;
    const balun_type *inputs, *outputs;
    size_t workspace_bytes;
    const char *report; /* JSON: kernels, rewrites and compile time. */
} balun_description;

/* Lasts as long as the executable. Null for a null one. */
BALUN_API const balun_description *balun_describe(const balun_executable *executable);

/* ---- Running. Calls with different outputs and workspaces may run at once. ---- */

typedef struct balun_buffers {
    void *const *inputs, *const *outputs;
    int input_count, output_count;
    void *workspace; /* Memory on the device, of any alignment and contents. */
    size_t workspace_bytes;
    void *stream; /* A CUstream or cudaStream_t, on which the work is only enqueued. */
} balun_buffers;

/* Nothing that the run writes may overlap another of its buffers. */
BALUN_API balun_status balun_run(const balun_executable *executable, const balun_buffers *buffers);

/* One kernel of the report, for timing. It reads what the kernels before it left in `buffers`. */
BALUN_API balun_status balun_run_kernel(const balun_executable *executable, int kernel,
                                        const balun_buffers *buffers);

/* How many threads a CPU kernel may use, in the whole process. 0 restores the default, which is
 * OMP_NUM_THREADS or else one for each processor. */
BALUN_API balun_status balun_set_threads(int count);

/* ---- Saved models: a folder with a program, its weights and kernels (docs/deployment.md). ---- */

typedef struct balun_model balun_model;

/* All zeros is a valid choice, as is null: the CPU, with the folder's kernels. */
typedef struct balun_load_options {
    balun_device device;
    int device_index;
    bool recompile; /* Loads no native code from the folder, and so needs a compiler. */
} balun_load_options;

BALUN_API balun_status balun_model_load(const char *folder, const balun_load_options *options,
                                        balun_model **model);
BALUN_API void balun_model_free(balun_model *model);

/* The values that a named size may take. `most` is INT64_MAX if there is no limit. */
typedef struct balun_range {
    const char *name;
    int64_t least, most;
} balun_range;

/* An input or output of a model. */
typedef struct balun_port {
    const char *name, *dtype;
    int rank;
    int64_t sizes[BALUN_MAX_RANK];          /* -1 where it varies. */
    const char *size_names[BALUN_MAX_RANK]; /* Of an input's axes that vary; else null. */
    const char *text;                       /* "f32[batch, 3, 224, 224]" */
    bool updated;                           /* Whether a run overwrites this input. */
} balun_port;

typedef struct balun_signature {
    int input_count, output_count, size_count;
    const balun_port *inputs, *outputs;
    const balun_range *sizes;
    const char *metadata; /* The JSON that was saved with it. */
    const char *kernels;  /* Which of the folder's it uses: "x86-64-v3, 16 threads", or "none". */
} balun_signature;

/* Lasts as long as the model. Null for a null one. */
BALUN_API const balun_signature *balun_model_signature(const balun_model *model);

/* A row-major tensor in a buffer of the caller's. */
typedef struct balun_tensor {
    void *data;
    size_t bytes; /* The room at `data`. */
    const char *dtype;
    int rank;
    int64_t sizes[BALUN_MAX_RANK];
    bool on_device; /* `data` is CUDA memory. Otherwise a model on CUDA copies it, and waits. */
} balun_tensor;

/* Gets ready for inputs of these shapes, and sets each output's dtype, rank and sizes, and in
 * `bytes` the room that it needs. It looks at no `data`. */
BALUN_API balun_status balun_model_prepare(balun_model *model, const balun_tensor *inputs,
                                           int input_count, balun_tensor *outputs,
                                           int output_count);

/* Fills each output's data, and sets its dtype, rank and sizes. Threads may run one model at once.
 * `stream` is as in balun_buffers. */
BALUN_API balun_status balun_model_run(balun_model *model, const balun_tensor *inputs,
                                       int input_count, balun_tensor *outputs, int output_count,
                                       void *stream);

/* The row-major contents of the program's input of this name, in host memory. */
typedef struct balun_weight {
    const char *name;
    const void *data;
    size_t bytes;
} balun_weight;

typedef struct balun_save_options {
    const balun_weight *weights;
    int weight_count;
    const balun_range *sizes; /* One for each of the program's named sizes. */
    int size_count;
    const char *const *targets; /* To ship kernels for: "x86-64-v3", "sm_90a". None: this CPU. */
    int target_count;
    const int *threads; /* Counts to schedule CPU kernels for. None: this machine's, 4, 16, 64. */
    int threads_count;
    const char *const *output_names; /* Null, or one for each. */
    bool tf32_matmul, tf32_convolution;
    const char *metadata; /* Null, or any JSON. */
} balun_save_options;

/* Writes a model. The folder appears whole or not at all, in place of any earlier model. */
BALUN_API balun_status balun_model_save(const balun_program *program,
                                        const balun_save_options *options, const char *folder);

#ifdef __cplusplus
}
#endif
#endif
