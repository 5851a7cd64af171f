/* Tells which NumPy it was compiled against. */

#include <Python.h>
#include <numpy/numpyconfig.h>

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_abi", NULL, -1};

PyMODINIT_FUNC PyInit__abi(void)
{
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddIntConstant(module, "NUMPY_ABI", NPY_ABI_VERSION) < 0)
        Py_CLEAR(module);
    return module;
}
