/* infer() and compile(): a program's text and options in, types or an executable out. */
#include "extension.h"

#include "base/arena.h"
#include "base/failure.h"

/* The Python arguments, and what they come to. */
typedef struct Request {
    const char *text, *device;
    PyObject *sizes, *inputs, *outputs, *frozen;
    Arena arena;
    balun_program *program;
    balun_options options;
    balun_type *types; /* Room for the outputs'. */
} Request;

/* Reading arguments unwinds with fail() like the library. A Python exception takes precedence. */
static void demand(bool condition, const char *what) {
    if (!condition || PyErr_Occurred())
        fail(BALUN_INVALID, "expected %s", what);
}

static balun_device device_named(const char *name) {
    if (!strcmp(name, "cuda"))
        return BALUN_CUDA;
    if (!strcmp(name, "cpu"))
        return BALUN_CPU;
    demand(!strcmp(name, "reference"), "the device cpu, cuda or reference");
    return BALUN_REFERENCE;
}

static void read_sizes(Request *request) {
    balun_binding *sizes = NEW_ARRAY(&request->arena, balun_binding, PyDict_Size(request->sizes));
    request->options.sizes = sizes;
    PyObject *name, *value;
    for (Py_ssize_t at = 0, length; PyDict_Next(request->sizes, &at, &name, &value);) {
        const char *chars = PyUnicode_AsUTF8AndSize(name, &length);
        demand(chars, "a size's name");
        sizes[request->options.size_count++] = (balun_binding){
            arena_copy(&request->arena, chars, (size_t)length + 1), PyLong_AsLongLong(value)};
        demand(true, "a size's value");
    }
}

static const balun_layout *read_layouts(Arena *arena, PyObject *list, int count) {
    demand(PyList_Size(list) == count, "one layout for each input and output");
    balun_layout *layouts = NEW_ARRAY(arena, balun_layout, count);
    for (int i = 0; i < count; i++) {
        PyObject *strides;
        demand(PyArg_ParseTuple(PyList_GetItem(list, i), "O!i", &PyTuple_Type, &strides,
                                &layouts[i].alignment),
               "strides and an alignment");
        int64_t *values = NEW_ARRAY(arena, int64_t, BALUN_MAX_RANK);
        for (int axis = 0; axis < PyTuple_Size(strides) && axis < BALUN_MAX_RANK; axis++)
            values[axis] = PyLong_AsLongLong(PyTuple_GetItem(strides, axis));
        demand(true, "integer strides");
        layouts[i].strides = values;
    }
    return layouts;
}

static const void *const *read_addresses(Arena *arena, PyObject *list, int count) {
    demand(PyList_Size(list) == count, "an address or 0 for each input");
    const void **addresses = NEW_ARRAY(arena, const void *, count);
    for (int i = 0; i < count; i++)
        addresses[i] = PyLong_AsVoidPtr(PyList_GetItem(list, i));
    demand(true, "integer addresses");
    return addresses;
}

static void free_program(void *program) {
    balun_program_free(program);
}

static void read_request(void *context) {
    Request *request = context;
    Arena *arena = &request->arena;
    const balun_status status = balun_program_parse(request->text, &request->program);
    if (status)
        fail(status, "%s", balun_error_message());
    arena_defer(arena, free_program, request->program);
    const int inputs = balun_program_input_count(request->program);
    const int outputs = balun_program_output_count(request->program);
    request->types = NEW_ARRAY(arena, balun_type, outputs);
    request->options.device = device_named(request->device);
    read_sizes(request);
    if (request->inputs) {
        request->options.inputs = read_layouts(arena, request->inputs, inputs);
        request->options.outputs = read_layouts(arena, request->outputs, outputs);
    }
    if (request->frozen && request->frozen != Py_None)
        request->options.frozen = read_addresses(arena, request->frozen, inputs);
}

static PyObject *type_as_tuple(const balun_type *type) {
    PyObject *sizes = PyTuple_New(type->rank);
    for (int axis = 0; sizes && axis < type->rank; axis++) {
        PyObject *size = PyLong_FromLongLong(type->sizes[axis]);
        if (!size || PyTuple_SetItem(sizes, axis, size))
            Py_CLEAR(sizes);
    }
    return sizes ? Py_BuildValue("sN", type->dtype, sizes) : NULL;
}

PyObject *core_infer(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Request request = {0};
    if (!PyArg_ParseTuple(arguments, "ssO!", &request.text, &request.device, &PyDict_Type,
                          &request.sizes))
        return NULL;
    balun_status status = attempt(read_request, &request);
    if (!status)
        status = balun_infer(request.program, &request.options, request.types);
    const int count = status ? 0 : balun_program_output_count(request.program);
    PyObject *types = status ? NULL : PyList_New(count);
    for (int i = 0; types && i < count; i++) {
        PyObject *type = type_as_tuple(&request.types[i]);
        if (!type || PyList_SetItem(types, i, type))
            Py_CLEAR(types);
    }
    arena_release(&request.arena);
    return status ? raise_failure(status) : types;
}

static void free_executable(PyObject *capsule) {
    balun_executable_free(PyCapsule_GetPointer(capsule, EXECUTABLE_CAPSULE));
}

#define SESSION_CAPSULE "balun_session"

static void free_session(PyObject *capsule) {
    balun_session_free(PyCapsule_GetPointer(capsule, SESSION_CAPSULE));
}

PyObject *core_session(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    balun_session *session;
    const balun_status status = balun_session_create(&session);
    if (status)
        return raise_failure(status);
    PyObject *capsule = PyCapsule_New(session, SESSION_CAPSULE, free_session);
    if (!capsule)
        balun_session_free(session);
    return capsule;
}

PyObject *core_compile(PyObject *Py_UNUSED(module), PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"text",    "device",       "sizes",       "inputs",
                            "outputs", "device_index", "tf32_matmul", "tf32_convolution",
                            "sources", "session",      "frozen",      NULL};
    Request request = {0};
    int tf32_matmul = 0, tf32_convolution = 0, sources = 0;
    PyObject *session = NULL;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "ssO!O!O!|$ipppOO", names, &request.text,
                                     &request.device, &PyDict_Type, &request.sizes, &PyList_Type,
                                     &request.inputs, &PyList_Type, &request.outputs,
                                     &request.options.device_index, &tf32_matmul, &tf32_convolution,
                                     &sources, &session, &request.frozen))
        return NULL;
    if (session && !(request.options.session = PyCapsule_GetPointer(session, SESSION_CAPSULE)))
        return NULL;
    request.options.sizes_vary = PyDict_Size(request.sizes) > 0;
    request.options.tf32_matmul = tf32_matmul;
    request.options.tf32_convolution = tf32_convolution;
    request.options.report_sources = sources;

    balun_executable *executable = NULL;
    balun_status status = attempt(read_request, &request);
    if (!status) {
        PyThreadState *thread = leave_python();
        status = balun_compile(request.program, &request.options, &executable);
        return_to_python(thread);
    }
    arena_release(&request.arena);
    if (status)
        return raise_failure(status);

    PyObject *capsule = PyCapsule_New(executable, EXECUTABLE_CAPSULE, free_executable);
    if (!capsule) {
        balun_executable_free(executable);
        return NULL;
    }
    const balun_description *description = balun_describe(executable);
    return Py_BuildValue("Nns", capsule, (Py_ssize_t)description->workspace_bytes,
                         description->report);
}
