/* A libcuda for tests. cuda-bindings asks it for every function by name, and driver.py answers. */

/* Python's own functions, which the interpreter that loads this library has. */
int PyGILState_Ensure(void);
void PyGILState_Release(int);
void *PyImport_ImportModule(const char *);
void *PyObject_CallMethod(void *, const char *, const char *, ...);
void *PyLong_AsVoidPtr(void *);
void PyErr_Print(void);

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long flags, int *status) {
    int state = PyGILState_Ensure();
    void *module = PyImport_ImportModule("tests.gpu.ptx.driver");
    void *address = module ? PyObject_CallMethod(module, "address_of", "s", name) : 0;
    if (!address)
        PyErr_Print();
    *function = address ? PyLong_AsVoidPtr(address) : 0;
    if (status)
        *status = !*function;
    PyGILState_Release(state);
    return 0;
}
