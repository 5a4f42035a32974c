/* The hot path: from a segment's arguments to its outputs without running any Python of ours.
 * The arguments' sizes, strides and alignments make a key, which finds a specialisation. */
#include "dlpack.h"
#include "extension.h"

#include "api/overlap.h"
#include "cpu/threads.h"

/* The fields of a dispatcher's state and of a specialisation, which are both tuples. */
enum { CACHE, PREPARE, SWITCHES, RECORDINGS, FROZEN };
enum { EXECUTABLE, ALLOCATORS, CUDA_INDEX };

/* CUDA kernels gain much from knowing that they can load 16 bytes at once. */
enum { CUDA_VECTOR_BYTES = 16 };

enum { KEY_WORDS_PER_TENSOR = 4 + 2 * BALUN_MAX_RANK, FEW_BUFFERS = 32 };

static PyTypeObject *tensor_type;
static const DLPackExchange *exchange;
static PyObject *is_inference_name, *version_name;

PyObject *core_use_tensor_type(PyObject *Py_UNUSED(module), PyObject *type) {
    PyObject *capsule = PyObject_GetAttrString(type, "__dlpack_c_exchange_api__");
    const DLPackExchange *table =
        capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    Py_XDECREF(capsule);
    if (!table)
        return NULL;
    if (!PyType_Check(type) || table->major_version != DLPACK_MAJOR_VERSION)
        return PyErr_Format(PyExc_TypeError, "%R is no tensor type with DLPack 1's interface",
                            type);
    threads_share_openmp();
    is_inference_name = PyUnicode_InternFromString("is_inference");
    version_name = PyUnicode_InternFromString("_version");
    if (!is_inference_name || !version_name)
        return NULL;
    exchange = table;
    tensor_type = (PyTypeObject *)Py_NewRef(type);
    Py_RETURN_NONE;
}

static bool is_tensor(PyObject *object) {
    return tensor_type && PyObject_TypeCheck(object, tensor_type);
}

/* Leaves the address of the first element in `data`. */
static bool borrow(PyObject *object, DLTensor *tensor) {
    if (!is_tensor(object)) {
        PyErr_Format(PyExc_TypeError, "expected a tensor, not %R", Py_TYPE(object));
        return false;
    }
    if (exchange->borrow(object, tensor))
        return false;
    if (tensor->byte_offset)
        tensor->data = (char *)tensor->data + tensor->byte_offset;
    return true;
}

/* Room for `count` items: `few` if they fit in it, else the heap's. */
static void *room_for(Py_ssize_t count, size_t size, void *few) {
    void *room = count <= FEW_BUFFERS ? few : PyMem_Calloc((size_t)count, size);
    return room ? room : PyErr_NoMemory();
}

static void leave_room(void *room, const void *few) {
    if (room != few)
        PyMem_Free(room);
}

/* Appends one argument to the key, and a tensor's address to the inputs. Null on failure. */
static int64_t *add_argument(PyObject *argument, int64_t *key, void **inputs, int *input_count) {
    if (PyLong_Check(argument)) {
        *key = PyLong_AsLongLong(argument);
        return *key == -1 && PyErr_Occurred() ? NULL : key + 1;
    }
    DLTensor tensor;
    if (!borrow(argument, &tensor))
        return NULL;
    inputs[(*input_count)++] = tensor.data;
    const bool vectors =
        tensor.device_type == DLPACK_CUDA && (uintptr_t)tensor.data % CUDA_VECTOR_BYTES == 0;
    *key++ = (int64_t)tensor.rank << 32 | tensor.type_code << 16 | tensor.bits << 8 | vectors;
    *key++ = (int64_t)tensor.device_type << 32 | (uint32_t)tensor.device_index;
    for (int axis = 0; axis < tensor.rank && axis < BALUN_MAX_RANK; axis++) {
        *key++ = tensor.sizes[axis];
        *key++ = tensor.strides[axis];
    }
    return key;
}

/* Appends what tells one frozen weight from another: its address and its version, which a tensor
 * made in inference mode lacks. */
static int64_t *add_identity(PyObject *weight, const void *address, int64_t *key) {
    PyObject *inference = PyObject_CallMethodObjArgs(weight, is_inference_name, NULL);
    if (!inference)
        return NULL;
    PyObject *version =
        inference == Py_True ? PyLong_FromLong(0) : PyObject_GetAttr(weight, version_name);
    Py_DECREF(inference);
    if (!version)
        return NULL;
    *key++ = (int64_t)(uintptr_t)address;
    *key++ = PyLong_AsLongLong(version);
    Py_DECREF(version);
    return key;
}

static PyObject *key_of(PyObject *state, PyObject *arguments, long switches, void **inputs,
                        int *input_count) {
    int64_t few[(FEW_BUFFERS + 1) * KEY_WORDS_PER_TENSOR];
    const Py_ssize_t count = PyTuple_Size(arguments);
    int64_t *words = room_for(count + 1, sizeof(int64_t[KEY_WORDS_PER_TENSOR]), few);
    if (!words)
        return NULL;
    int64_t *end = words;
    *end++ = switches;
    PyObject *frozen = PyTuple_GetItem(state, FROZEN);
    const char *roles = PyBytes_Size(frozen) == count ? PyBytes_AsString(frozen) : NULL;
    for (Py_ssize_t i = 0; end && i < count; i++) {
        PyObject *argument = PyTuple_GetItem(arguments, i);
        end = add_argument(argument, end, inputs, input_count);
        if (end && roles && roles[i] && is_tensor(argument))
            end = add_identity(argument, inputs[*input_count - 1], end);
    }
    PyObject *key =
        end ? PyBytes_FromStringAndSize((char *)words, (char *)end - (char *)words) : NULL;
    leave_room(words, few);
    return key;
}

static PyObject *specialisation_for(PyObject *state, PyObject *arguments, void **inputs,
                                    int *input_count) {
    long switches = 0;
    PyObject *read_switches = PyTuple_GetItem(state, SWITCHES);
    if (read_switches != Py_None) {
        PyObject *result = PyObject_CallNoArgs(read_switches);
        switches = result ? PyLong_AsLong(result) : -1;
        Py_XDECREF(result);
        if (switches == -1 && PyErr_Occurred())
            return NULL;
    }
    PyObject *key = key_of(state, arguments, switches, inputs, input_count);
    if (!key)
        return NULL;
    PyObject *found = Py_XNewRef(PyDict_GetItem(PyTuple_GetItem(state, CACHE), key));
    if (!found || PyList_Size(PyTuple_GetItem(state, RECORDINGS))) {
        Py_XDECREF(found);
        found =
            PyObject_CallFunction(PyTuple_GetItem(state, PREPARE), "OlO", key, switches, arguments);
    }
    Py_DECREF(key);
    return found;
}

static PyObject *allocate(PyObject *allocators) {
    const Py_ssize_t count = PyTuple_Size(allocators);
    PyObject *tensors = PyList_New(count);
    for (Py_ssize_t i = 0; tensors && i < count; i++) {
        PyObject *tensor = PyObject_CallNoArgs(PyTuple_GetItem(allocators, i));
        if (!tensor || PyList_SetItem(tensors, i, tensor))
            Py_CLEAR(tensors);
    }
    return tensors;
}

static bool read_addresses(PyObject *tensors, void **addresses) {
    for (Py_ssize_t i = 0; i < PyList_Size(tensors); i++) {
        DLTensor tensor;
        if (!borrow(PyList_GetItem(tensors, i), &tensor))
            return false;
        addresses[i] = tensor.data;
    }
    return true;
}

/* Runs one kernel, or all if `kernel` is null. `written` is what the allocators made: the outputs,
 * then the workspace if there is one. */
static bool launch(PyObject *specialisation, const int *kernel, void *const *inputs,
                   int input_count, PyObject *written) {
    const balun_executable *executable =
        PyCapsule_GetPointer(PyTuple_GetItem(specialisation, EXECUTABLE), EXECUTABLE_CAPSULE);
    void *few[FEW_BUFFERS];
    const int count = (int)PyList_Size(written);
    void **outputs = executable ? room_for(count, sizeof(void *), few) : NULL;
    if (!outputs)
        return false;
    balun_buffers buffers = {inputs, outputs, input_count, count,
                             .workspace_bytes = balun_describe(executable)->workspace_bytes};
    const int cuda_index = (int)PyLong_AsLong(PyTuple_GetItem(specialisation, CUDA_INDEX));
    bool ready =
        read_addresses(written, outputs) &&
        (cuda_index < 0 || !exchange->current_stream(DLPACK_CUDA, cuda_index, &buffers.stream));
    if (ready) {
        if (buffers.workspace_bytes && count)
            buffers.workspace = outputs[--buffers.output_count];
        PyThreadState *thread = PyEval_SaveThread();
        const balun_status status = kernel ? balun_run_kernel(executable, *kernel, &buffers)
                                           : balun_run(executable, &buffers);
        PyEval_RestoreThread(thread);
        ready = !status || raise_failure(status);
    }
    leave_room(outputs, few);
    return ready;
}

static PyObject *run(PyObject *specialisation, PyObject *arguments, void *const *inputs,
                     int input_count) {
    PyObject *executable = PyTuple_GetItem(specialisation, EXECUTABLE);
    if (!executable)
        return NULL;
    if (!PyCapsule_CheckExact(executable))
        return PyObject_Call(executable, arguments, NULL);
    PyObject *written = allocate(PyTuple_GetItem(specialisation, ALLOCATORS));
    if (written && !launch(specialisation, NULL, inputs, input_count, written))
        Py_CLEAR(written);
    return written;
}

static PyObject *dispatch(PyObject *state, PyObject *arguments) {
    void *few[FEW_BUFFERS];
    void **inputs = room_for(PyTuple_Size(arguments), sizeof(void *), few);
    if (!inputs)
        return NULL;
    int input_count = 0;
    PyObject *specialisation = specialisation_for(state, arguments, inputs, &input_count);
    PyObject *result = specialisation ? run(specialisation, arguments, inputs, input_count) : NULL;
    Py_XDECREF(specialisation);
    leave_room(inputs, few);
    return result;
}

PyObject *core_dispatcher(PyObject *module, PyObject *arguments) {
    static PyMethodDef definition = {"segment", dispatch, METH_VARARGS};
    PyObject *cache, *prepare, *switches, *recordings, *frozen;
    if (!PyArg_ParseTuple(arguments, "O!OOO!S", &PyDict_Type, &cache, &prepare, &switches,
                          &PyList_Type, &recordings, &frozen))
        return NULL;
    PyObject *module_name = PyModule_GetNameObject(module);
    PyObject *function =
        module_name ? PyCFunction_NewEx(&definition, arguments, module_name) : NULL;
    Py_XDECREF(module_name);
    return function;
}

PyObject *core_run_kernel(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *specialisation, *read, *written;
    int kernel;
    if (!PyArg_ParseTuple(arguments, "O!iO!O!", &PyTuple_Type, &specialisation, &kernel,
                          &PyList_Type, &read, &PyList_Type, &written))
        return NULL;
    void *few[FEW_BUFFERS];
    void **inputs = room_for(PyList_Size(read), sizeof(void *), few);
    const bool done = inputs && read_addresses(read, inputs) &&
                      launch(specialisation, &kernel, inputs, (int)PyList_Size(read), written);
    leave_room(inputs, few);
    return done ? Py_NewRef(Py_None) : NULL;
}

static Span span_of(const DLTensor *tensor, bool written) {
    int64_t elements = 1;
    for (int axis = 0; elements && axis < tensor->rank; axis++)
        elements =
            tensor->sizes[axis] ? elements + (tensor->sizes[axis] - 1) * tensor->strides[axis] : 0;
    return (Span){(uintptr_t)tensor->data, (uintptr_t)elements * tensor->bits / 8, written};
}

PyObject *core_conflict(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *values;
    const char *roles;
    Py_ssize_t count;
    if (!PyArg_ParseTuple(arguments, "O!s#", &PyTuple_Type, &values, &roles, &count))
        return NULL;
    Span few[FEW_BUFFERS], *spans = room_for(count, sizeof(Span), few);
    int filled = 0;
    bool borrowed = spans;
    for (Py_ssize_t i = 0; borrowed && i < count; i++) {
        if (roles[i] == '-')
            continue;
        PyObject *value = PyTuple_GetItem(values, i);
        DLTensor tensor;
        borrowed = value && borrow(value, &tensor);
        if (borrowed)
            spans[filled++] = span_of(&tensor, roles[i] == 'w');
    }
    PyObject *result = borrowed ? PyBool_FromLong(spans_conflict(spans, filled)) : NULL;
    leave_room(spans, few);
    return result;
}
