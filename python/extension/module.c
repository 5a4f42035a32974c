/* The module, its exceptions, and its advice to the kernel about memory. */
#include "extension.h"

#include <sys/mman.h>
#include <unistd.h>

static PyObject *error_type, *invalid_type, *unsupported_type, *out_of_range_type;

PyObject *raise_failure(balun_status status) {
    PyObject *type = status == BALUN_NO_MEMORY      ? PyExc_MemoryError
                     : status == BALUN_INVALID      ? invalid_type
                     : status == BALUN_UNSUPPORTED  ? unsupported_type
                     : status == BALUN_OUT_OF_RANGE ? out_of_range_type
                                                    : error_type;
    return PyErr_Occurred() ? NULL : PyErr_Format(type, "%s", balun_error_message());
}

static bool signal_handler_raises(void *thread) {
    PyEval_RestoreThread(thread);
    const bool raised = PyErr_Occurred() || PyErr_CheckSignals();
    PyEval_SaveThread();
    return raised;
}

PyThreadState *leave_python(void) {
    PyThreadState *thread = PyEval_SaveThread();
    balun_set_interrupt(signal_handler_raises, thread);
    return thread;
}

void return_to_python(PyThreadState *thread) {
    balun_set_interrupt(NULL, NULL);
    PyEval_RestoreThread(thread);
}

/* Only pages that lie wholly inside the block are advised. A refusal costs only speed. */
static PyObject *advise(PyObject *arguments, int advice) {
    unsigned long long address, bytes;
    if (!PyArg_ParseTuple(arguments, "KK", &address, &bytes))
        return NULL;
    const uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
    const uintptr_t start = (address + page - 1) / page * page,
                    end = (address + bytes) / page * page;
    if (start < end)
        madvise((void *)start, end - start, advice); // NOLINT(performance-no-int-to-ptr)
    Py_RETURN_NONE;
}

static PyObject *advise_huge_pages(PyObject *Py_UNUSED(module), PyObject *arguments) {
    return advise(arguments, MADV_HUGEPAGE);
}

static PyObject *advise_reclaimable(PyObject *Py_UNUSED(module), PyObject *arguments) {
    return advise(arguments, MADV_FREE);
}

static PyMethodDef functions[] = {
    {"infer", core_infer, METH_VARARGS},
    {"session", core_session, METH_NOARGS},
    {"compile", (PyCFunction)(void (*)(void))core_compile, METH_VARARGS | METH_KEYWORDS},
    {"use_tensor_type", core_use_tensor_type, METH_O},
    {"dispatcher", core_dispatcher, METH_VARARGS},
    {"run_kernel", core_run_kernel, METH_VARARGS},
    {"conflict", core_conflict, METH_VARARGS},
    {"save", core_save, METH_VARARGS},
    {"load", core_load, METH_VARARGS},
    {"run_model", core_run_model, METH_VARARGS},
    {"borrow", core_borrow, METH_O},
    {"advise_huge_pages", advise_huge_pages, METH_VARARGS},
    {"advise_reclaimable", advise_reclaimable, METH_VARARGS},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "balun._core", .m_size = -1,
                                 .m_methods = functions};

static bool add_exception(PyObject *module, const char *name, PyObject *base, PyObject **type) {
    *type = PyErr_NewException(name, base, NULL);
    return *type && PyModule_AddObjectRef(module, strchr(name, '.') + 1, *type) == 0;
}

/* PyTorch raises IndexError from some operators and RuntimeError from others, so it is both. */
static bool add_out_of_range(PyObject *module) {
    PyObject *bases = PyTuple_Pack(2, error_type, PyExc_IndexError);
    const bool added =
        bases && add_exception(module, "balun.OutOfRange", bases, &out_of_range_type);
    Py_XDECREF(bases);
    return added;
}

PyMODINIT_FUNC PyInit__core(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && add_exception(module, "balun.Error", PyExc_RuntimeError, &error_type) &&
        add_exception(module, "balun.Invalid", error_type, &invalid_type) &&
        add_exception(module, "balun.Unsupported", error_type, &unsupported_type) &&
        add_out_of_range(module))
        return module;
    Py_XDECREF(module);
    return NULL;
}
