/* Four figures of a float32 array in one pass, compiled. numpy takes a pass for each, and does that
 * for other arrays, and where this file could not be built.
 */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#if defined(Py_GIL_DISABLED) || defined(PYPY_VERSION)
#error "This file relies on CPython's GIL."
#endif
#if !defined(__x86_64__) || !defined(__GLIBC__) || defined(__clang__) || __GNUC__ < 8
#error "Without vector code the loop is slower than numpy, so it is built only by GCC for x86-64."
#endif

enum {
    WIDTH = 16,     /* So many values go side by side, which the compiler turns into vector code. */
    BLOCK = 1024,   /* float32 sums stay accurate over so few values. */
    AHEAD = 4096,   /* bytes. The CPU's own prefetching stops at the end of each page. */
    LONG = 1 << 20, /* Other threads run during a longer pass. Getting the GIL back can take 5 ms. */
};

typedef struct { double low, high, total, squares; } Figures;

__attribute__((target_clones("avx2", "default"), optimize("O3"))) /* The CPU picks one at import. */
static Figures figures_of(const float *values, Py_ssize_t count) {
    Figures all = {values[0], values[0], 0.0, 0.0};
    float lows[WIDTH], highs[WIDTH];
    Py_ssize_t at = 0;
    for (int i = 0; i < WIDTH; i++) lows[i] = highs[i] = values[0];
    while (count - at >= WIDTH) {
        float totals[WIDTH] = {0}, squares[WIDTH] = {0};
        for (Py_ssize_t end = Py_MIN(at + BLOCK, count); end - at >= WIDTH; at += WIDTH) {
            __builtin_prefetch((void *)((uintptr_t)(values + at) + AHEAD)); /* Any address is safe. */
#pragma GCC unroll 1 /* Unrolled, it would not become vector code. */
            for (int i = 0; i < WIDTH; i++) {
                float x = values[at + i];
                lows[i] = lows[i] < x ? lows[i] : x;
                highs[i] = highs[i] > x ? highs[i] : x;
                totals[i] += x;
                squares[i] += x * x;
            }
        }
        for (int i = 0; i < WIDTH; i++) all.total += totals[i], all.squares += squares[i];
    }
    for (int i = 0; i < WIDTH; i++) {
        all.low = Py_MIN(all.low, lows[i]);
        all.high = Py_MAX(all.high, highs[i]);
    }
    for (; at < count; at++) {
        double x = values[at];
        all = (Figures){Py_MIN(all.low, x), Py_MAX(all.high, x), all.total + x, all.squares + x * x};
    }
    return all;
}

/* The extremes mean nothing unless the sums are finite. It is None for any other kind of array. */
static PyObject *figures(PyObject *module, PyObject *array) {
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_RECORDS_RO) < 0) return NULL;
    Py_ssize_t count = view.len / sizeof(float);
    int fits = count && view.format && !strcmp(view.format, "f") && PyBuffer_IsContiguous(&view, 'A');
    PyThreadState *thread = fits && count > LONG ? PyEval_SaveThread() : NULL;
    Figures all = fits ? figures_of(view.buf, count) : (Figures){0};
    if (thread) PyEval_RestoreThread(thread);
    PyBuffer_Release(&view);
    return fits ? Py_BuildValue("dddd", all.low, all.high, all.total, all.squares) : Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {{"figures", figures, METH_O}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_floats", NULL, -1, functions};

PyMODINIT_FUNC PyInit__floats(void) { return PyModule_Create(&definition); }
