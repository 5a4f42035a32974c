/* balun._core: the C library, as the PyTorch adapter needs it. */
#include <Python.h>

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "balun._core", .m_size = -1};

PyMODINIT_FUNC PyInit__core(void) {
    return PyModule_Create(&definition);
}
