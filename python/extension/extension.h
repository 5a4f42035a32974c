/* balun._core: the C library, as the PyTorch adapter needs it. _core.pyi describes its functions.
 * It links only Python's limited API, and reaches tensors through DLPack. */
#ifndef BALUN_EXTENSION_H
#define BALUN_EXTENSION_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "balun.h"

#define EXECUTABLE_CAPSULE "balun_executable"

/* Raises the library's latest failure, unless an exception is pending, and returns null. */
PyObject *raise_failure(balun_status status);

/* Around work that may compile. The GIL is released, but signal handlers still get to run, and an
 * exception in one, as from Ctrl-C, interrupts the work. */
PyThreadState *leave_python(void);
void return_to_python(PyThreadState *thread);

PyObject *core_infer(PyObject *module, PyObject *arguments);
PyObject *core_session(PyObject *module, PyObject *arguments);
PyObject *core_compile(PyObject *module, PyObject *arguments, PyObject *keywords);

PyObject *core_use_tensor_type(PyObject *module, PyObject *type);
PyObject *core_dispatcher(PyObject *module, PyObject *arguments);
PyObject *core_run_kernel(PyObject *module, PyObject *arguments);
PyObject *core_conflict(PyObject *module, PyObject *arguments);

PyObject *core_save(PyObject *module, PyObject *arguments);
PyObject *core_load(PyObject *module, PyObject *arguments);
PyObject *core_run_model(PyObject *module, PyObject *arguments);
PyObject *core_borrow(PyObject *module, PyObject *capsule);

PyObject *tuple_of_integers(const int64_t *values, int count);

#endif
