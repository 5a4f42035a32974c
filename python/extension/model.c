/* Saved models: save(), load(), run_model(), and borrow() for the tensors that they are given. */
#include "dlpack.h"
#include "extension.h"

#include "base/failure.h"

#define MODEL_CAPSULE "balun_model"

/* Converts each item of a list, or returns null with an exception. Python's allocator owns the
 * array, and the list owns any strings in it. */
static void *array_from(PyObject *list, size_t size, bool (*convert)(PyObject *, void *),
                        int *count) {
    *count = (int)PyList_Size(list);
    char *items = *count < 0 ? NULL : PyMem_Calloc((size_t)*count, size);
    for (int i = 0; items && i < *count; i++) {
        if (!convert(PyList_GetItem(list, i), items + (size_t)i * size)) {
            PyMem_Free(items);
            return NULL;
        }
    }
    return items || PyErr_Occurred() ? items : (void *)PyErr_NoMemory();
}

static int to_address(PyObject *number, void *address) {
    *(void **)address = PyLong_AsVoidPtr(number);
    return !PyErr_Occurred();
}

static bool to_weight(PyObject *tuple, void *item) {
    balun_weight *weight = item;
    return PyArg_ParseTuple(tuple, "sO&n", &weight->name, to_address, &weight->data,
                            &weight->bytes);
}

static bool to_range(PyObject *tuple, void *item) {
    balun_range *range = item;
    return PyArg_ParseTuple(tuple, "sLL", &range->name, &range->least, &range->most);
}

static bool to_string(PyObject *string, void *item) {
    return PyArg_Parse(string, "s", item);
}

static bool to_int(PyObject *number, void *item) {
    return PyArg_Parse(number, "i", item);
}

static bool to_tensor(PyObject *tuple, void *item) {
    balun_tensor *tensor = item;
    PyObject *shape, *owner;
    int on_device;
    if (!PyArg_ParseTuple(tuple, "O&nsO!pO", to_address, &tensor->data, &tensor->bytes,
                          &tensor->dtype, &PyTuple_Type, &shape, &on_device, &owner))
        return false;
    tensor->on_device = on_device;
    tensor->rank = (int)PyTuple_Size(shape);
    for (int axis = 0; axis < tensor->rank && axis < BALUN_MAX_RANK; axis++)
        tensor->sizes[axis] = PyLong_AsLongLong(PyTuple_GetItem(shape, axis));
    return !PyErr_Occurred();
}

static PyObject *list_from(const void *items, size_t size, PyObject *(*convert)(const void *),
                           int count) {
    PyObject *list = PyList_New(count);
    for (int i = 0; list && i < count; i++) {
        PyObject *item = convert((const char *)items + (size_t)i * size);
        if (!item || PyList_SetItem(list, i, item))
            Py_CLEAR(list);
    }
    return list;
}

PyObject *tuple_of_integers(const int64_t *values, int count) {
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        PyObject *value = PyLong_FromLongLong(values[i]);
        if (!value || PyTuple_SetItem(tuple, i, value))
            Py_CLEAR(tuple);
    }
    return tuple;
}

static PyObject *from_port(const void *item) {
    const balun_port *port = item;
    PyObject *shape = tuple_of_integers(port->sizes, port->rank);
    for (int axis = 0; shape && axis < port->rank; axis++) {
        if (port->sizes[axis] >= 0)
            continue;
        PyObject *name = Py_BuildValue("z", port->size_names[axis]);
        if (!name || PyTuple_SetItem(shape, axis, name))
            Py_CLEAR(shape);
    }
    return Py_BuildValue("ssNN", port->name, port->dtype, shape, PyBool_FromLong(port->updated));
}

static PyObject *from_range(const void *item) {
    const balun_range *range = item;
    return range->most == INT64_MAX ? Py_BuildValue("sLz", range->name, range->least, NULL)
                                    : Py_BuildValue("sLL", range->name, range->least, range->most);
}

static PyObject *from_tensor(const void *item) {
    const balun_tensor *tensor = item;
    return Py_BuildValue("sN", tensor->dtype, tuple_of_integers(tensor->sizes, tensor->rank));
}

PyObject *core_save(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *text, *folder;
    PyObject *weights, *sizes, *targets, *threads, *outputs, *result = NULL;
    int tf32_matmul, tf32_convolution, output_count;
    balun_save_options o = {0};
    if (!PyArg_ParseTuple(arguments, "syOOOOOpps", &text, &folder, &weights, &sizes, &targets,
                          &threads, &outputs, &tf32_matmul, &tf32_convolution, &o.metadata))
        return NULL;
    o.tf32_matmul = tf32_matmul;
    o.tf32_convolution = tf32_convolution;
    o.weights = array_from(weights, sizeof(balun_weight), to_weight, &o.weight_count);
    o.sizes = o.weights ? array_from(sizes, sizeof(balun_range), to_range, &o.size_count) : NULL;
    o.targets = o.sizes ? array_from(targets, sizeof(char *), to_string, &o.target_count) : NULL;
    o.threads = o.targets ? array_from(threads, sizeof(int), to_int, &o.threads_count) : NULL;
    o.output_names =
        o.threads ? array_from(outputs, sizeof(char *), to_string, &output_count) : NULL;
    if (o.output_names) {
        PyThreadState *thread = leave_python();
        balun_program *program;
        balun_status status = balun_program_parse(text, &program);
        const bool named = status || balun_program_output_count(program) == output_count;
        if (!status && named)
            status = balun_model_save(program, &o, folder);
        balun_program_free(program);
        return_to_python(thread);
        result = !named   ? PyErr_Format(PyExc_ValueError, "expected a name for each output")
                 : status ? raise_failure(status)
                          : Py_NewRef(Py_None);
    }
    const void *arrays[] = {o.weights, o.sizes, o.targets, o.threads, o.output_names};
    for (int i = 0; i < COUNT_OF(arrays); i++)
        PyMem_Free((void *)arrays[i]);
    return result;
}

static void free_model(PyObject *capsule) {
    balun_model_free(PyCapsule_GetPointer(capsule, MODEL_CAPSULE));
}

PyObject *core_load(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *folder;
    int cuda, index, recompile;
    if (!PyArg_ParseTuple(arguments, "ypip", &folder, &cuda, &index, &recompile))
        return NULL;
    const balun_load_options options = {cuda ? BALUN_CUDA : BALUN_CPU, index, recompile};
    balun_model *model;
    PyThreadState *thread = leave_python();
    const balun_status status = balun_model_load(folder, &options, &model);
    return_to_python(thread);
    if (status)
        return raise_failure(status);
    PyObject *capsule = PyCapsule_New(model, MODEL_CAPSULE, free_model);
    if (!capsule) {
        balun_model_free(model);
        return NULL;
    }
    const balun_signature *s = balun_model_signature(model);
    return Py_BuildValue("NNNNss", capsule,
                         list_from(s->inputs, sizeof(balun_port), from_port, s->input_count),
                         list_from(s->outputs, sizeof(balun_port), from_port, s->output_count),
                         list_from(s->sizes, sizeof(balun_range), from_range, s->size_count),
                         s->metadata, s->kernels);
}

PyObject *core_run_model(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule, *read, *written, *result = NULL;
    void *stream;
    if (!PyArg_ParseTuple(arguments, "OOOO&", &capsule, &read, &written, to_address, &stream))
        return NULL;
    balun_model *model = PyCapsule_GetPointer(capsule, MODEL_CAPSULE);
    if (!model)
        return NULL;
    int input_count, output_count = balun_model_signature(model)->output_count;
    balun_tensor *inputs = array_from(read, sizeof *inputs, to_tensor, &input_count),
                 *outputs = NULL;
    if (inputs && written != Py_None)
        outputs = array_from(written, sizeof *outputs, to_tensor, &output_count);
    else if (inputs && !(outputs = PyMem_Calloc((size_t)output_count, sizeof *outputs)))
        PyErr_NoMemory();
    if (outputs) {
        PyThreadState *thread = leave_python();
        const balun_status status =
            written == Py_None
                ? balun_model_prepare(model, inputs, input_count, outputs, output_count)
                : balun_model_run(model, inputs, input_count, outputs, output_count, stream);
        return_to_python(thread);
        result = status ? raise_failure(status)
                        : list_from(outputs, sizeof *outputs, from_tensor, output_count);
    }
    PyMem_Free(inputs);
    PyMem_Free(outputs);
    return result;
}

/* A DLManagedTensor starts with its DLTensor. The capsule stays unused, and so frees it. */
PyObject *core_borrow(PyObject *Py_UNUSED(module), PyObject *capsule) {
    const DLTensor *tensor = PyCapsule_GetPointer(capsule, "dltensor");
    if (!tensor)
        return NULL;
    return Py_BuildValue("KiiNN", (uintptr_t)tensor->data + tensor->byte_offset, tensor->type_code,
                         tensor->bits / 8, tuple_of_integers(tensor->sizes, tensor->rank),
                         tensor->strides ? tuple_of_integers(tensor->strides, tensor->rank)
                                         : Py_NewRef(Py_None));
}
