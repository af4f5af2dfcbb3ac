/* The payload of plain values, and of dicts, lists and tuples of them, compiled. size.py has the whole rule, and
 * gets every element for which this file gives up. Both pass the same tests.
 */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#if defined(Py_GIL_DISABLED) || defined(PYPY_VERSION)
#error "This file relies on CPython's GIL."
#endif

/* These lie far below the walk's limits. A cycle ends at the first, and the second bounds how long
 * other threads wait for the GIL. */
enum { DEEPEST = 8, MOST_VALUES = 100000 };
enum { FAILED = -1, GAVE_UP = -2 };
enum { PLAIN, LEAF_SIZES, NDARRAY, PLAIN_DTYPES, SETTINGS }; /* the arguments of `sizer` */

static PyObject *dtype_name, *nbytes_name;

/* It takes over the reference to `number`. The bound keeps any sum from overflowing. */
static long long taken(PyObject *number) {
    int overflow;
    if (!number) return FAILED;
    long long size = PyLong_CheckExact(number) ? PyLong_AsLongLongAndOverflow(number, &overflow) : -1;
    Py_DECREF(number);
    return size < 0 || size > LLONG_MAX / MOST_VALUES ? GAVE_UP : size;
}

static long long leaf_size(PyObject *settings, PyObject *x) {
    if ((PyObject *)Py_TYPE(x) == PyTuple_GET_ITEM(settings, NDARRAY)) {
        PyObject *dtype = PyObject_GetAttr(x, dtype_name);
        int is_plain = dtype ? PySet_Contains(PyTuple_GET_ITEM(settings, PLAIN_DTYPES), dtype) : -1;
        Py_XDECREF(dtype);
        return is_plain < 0 ? FAILED : is_plain ? taken(PyObject_GetAttr(x, nbytes_name)) : GAVE_UP;
    }
    PyObject *rules = PyTuple_GET_ITEM(settings, LEAF_SIZES);
    PyObject *rule = Py_XNewRef(PyDict_GetItemWithError(rules, (PyObject *)Py_TYPE(x)));
    if (!rule) return PyErr_Occurred() ? FAILED : GAVE_UP;
    PyObject *size = PyObject_CallOneArg(rule, x);
    Py_DECREF(rule);
    return taken(size);
}

/* A rule is Python code, so another thread may change the container between two of its values. */
static int next_value(PyObject *x, Py_ssize_t *at, PyObject **value) {
    if (PyDict_CheckExact(x)) return PyDict_Next(x, at, NULL, value);
    if (*at >= PySequence_Fast_GET_SIZE(x)) return 0;
    *value = PySequence_Fast_ITEMS(x)[(*at)++];
    return 1;
}

static long long size_of(PyObject *settings, PyObject *x, int depth, Py_ssize_t *room) {
    int overflow;
    if (PyFloat_CheckExact(x)) return 8;
    if (PyLong_CheckExact(x)) return PyLong_AsLongLongAndOverflow(x, &overflow), overflow ? GAVE_UP : 8;
    if (PyBytes_CheckExact(x)) return PyBytes_GET_SIZE(x);
    if (PyUnicode_CheckExact(x) && PyUnicode_IS_COMPACT_ASCII(x)) return PyUnicode_GET_LENGTH(x);
    if (!(PyDict_CheckExact(x) || PyList_CheckExact(x) || PyTuple_CheckExact(x)))
        return leaf_size(settings, x);
    if (depth == DEEPEST || PyObject_Length(x) > *room) return GAVE_UP;
    long long total = 0;
    PyObject *value;
    for (Py_ssize_t at = 0; next_value(x, &at, &value);) {
        Py_INCREF(value);
        long long size = --*room < 0 ? GAVE_UP : size_of(settings, value, depth + 1, room);
        Py_DECREF(value);
        if (size < 0) return size;
        total += size;
    }
    return total;
}

static PyObject *container_size(PyObject *settings, PyObject *x) {
    Py_ssize_t room = MOST_VALUES;
    long long size = size_of(settings, x, 0, &room);
    if (size == GAVE_UP) return PyObject_CallOneArg(PyTuple_GET_ITEM(settings, PLAIN), x);
    return size == FAILED ? NULL : PyLong_FromLongLong(size);
}

static PyObject *sizer(PyObject *module, PyObject *settings) {
    static PyMethodDef function = {"container_size", container_size, METH_O};
    if (PyTuple_GET_SIZE(settings) != SETTINGS) return PyErr_Format(PyExc_TypeError, "wrong arguments");
    return PyCFunction_New(&function, settings);
}

static PyMethodDef functions[] = {{"sizer", sizer, METH_VARARGS}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_size", NULL, -1, functions};

PyMODINIT_FUNC PyInit__size(void) {
    dtype_name = PyUnicode_InternFromString("dtype");
    nbytes_name = PyUnicode_InternFromString("nbytes");
    return dtype_name && nbytes_name ? PyModule_Create(&definition) : NULL;
}
