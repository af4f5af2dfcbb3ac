/* hot_path.py's three functions, compiled. That file says what they do, and runs where this one
 * could not be built. Both pass the same tests.
 *
 * This file has only the usual call. It hands any other to the Python function before anything has
 * happened. It reads and writes the `__slots__` of the Python classes in place, which is what makes
 * it quick. It never trusts what a slot holds: a wrong type is an error, and not a crash.
 */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <frameobject.h>
#include <structmember.h>

#if defined(Py_GIL_DISABLED) || defined(PYPY_VERSION)
#error "This file relies on CPython's GIL."
#endif

enum { NEXT, CALL, FIND };            /* which of the functions an object stands for */
enum { CURSOR, LANE, STATE, CONTEXT }; /* the classes that it is given */

#define SLOTS(X) \
    X(CURSOR, dtype) X(CURSOR, extras_after) X(CURSOR, function) X(CURSOR, has_extras) \
    X(CURSOR, hot_lanes) X(CURSOR, index) X(CURSOR, keyed) X(CURSOR, sizes) \
    X(LANE, began) X(LANE, context) X(LANE, ends) X(LANE, head) X(LANE, index) X(LANE, inners) \
    X(LANE, limit) X(LANE, nested) X(LANE, sizes) X(LANE, starts) X(LANE, used) \
    X(STATE, context) X(STATE, nested_seconds) X(CONTEXT, index)

#define NAMES(X) \
    X(_pipestats) X(dtype) X(nbytes) X(now) X(pause) X(stages) X(state) X(write_extras)

#define AS_NUMBER(owner, name) owner##_##name,
#define AS_ROW(owner, name) {owner, #name},
#define AS_FIELD(text) PyObject *text;
#define INTERN(text) \
    if (!(name.text = PyUnicode_InternFromString(#text))) return NULL;

enum { SLOTS(AS_NUMBER) SLOT_COUNT };
static const struct { int owner; const char *name; } slots[] = {SLOTS(AS_ROW)};
static struct { NAMES(AS_FIELD) } name;

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *plain, *classes, *threads, *ndarray, *perf_counter, *weak_references;
    int job;
    Py_ssize_t offsets[SLOT_COUNT];
} Compiled;

/* One call. It owns its references, since the user's code may drop all the others. */
typedef struct {
    PyObject *cursor, *state, *lane, *outer, *index, *now, *element;
    double start, end, nested;
} Call;

#define PLACE(object, slot) (*(PyObject **)((char *)(object) + self->offsets[slot]))
#define GET(object, slot) (PLACE(object, slot) ? PLACE(object, slot) : Py_None)
#define SET(object, slot, value) put(&PLACE(object, slot), value)
#define IS(object, cls) PyObject_TypeCheck(object, (PyTypeObject *)PyTuple_GET_ITEM(self->classes, cls))

/* As in Python's own API, a function that returns an int gives -1 after an error. */

/* It takes over the reference to `value`. */
static int put(PyObject **place, PyObject *value) {
    if (!value) return -1;
    Py_XSETREF(*place, value);
    return 0;
}

static int as_double(PyObject *value, double *result) {
    *result = PyFloat_CheckExact(value) ? PyFloat_AS_DOUBLE(value) : PyFloat_AsDouble(value);
    return *result == -1.0 && PyErr_Occurred() ? -1 : 0;
}

static int as_whole(PyObject *value, long long *result) {
    *result = PyLong_AsLongLong(value);
    return *result == -1 && PyErr_Occurred() ? -1 : 0;
}

/* The writes are volatile so that they keep their order: the last one publishes a record. */
static int write_whole(PyObject *view, long long at, int64_t value) {
    if (!PyMemoryView_Check(view) || ((PyMemoryViewObject *)view)->flags & _Py_MEMORYVIEW_RELEASED
        || at < 0 || at >= PyMemoryView_GET_BUFFER(view)->len / 8) {
        PyErr_SetString(PyExc_IndexError, "a lane has no such word");
        return -1;
    }
    ((volatile int64_t *)PyMemoryView_GET_BUFFER(view)->buf)[at] = value;
    return 0;
}

static int write_double(PyObject *view, long long at, double value) {
    int64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return write_whole(view, at, bits);
}

static int read_clock(Compiled *self, Call *call, double *result) {
#ifdef __linux__
    /* This is what `perf_counter` does here, without the ten functions on the way to it. */
    struct timespec time;
    if (call->now == self->perf_counter && !clock_gettime(CLOCK_MONOTONIC, &time))
        return *result = (double)(time.tv_sec * 1000000000LL + time.tv_nsec) / 1e9, 0;
#endif
    PyObject *reading = PyObject_CallNoArgs(call->now);
    int status = reading ? as_double(reading, result) : -1;
    Py_XDECREF(reading);
    return status;
}

static PyObject *global(Compiled *self, const char *key) {
    PyObject *value = PyDict_GetItemString(PyFunction_GET_GLOBALS(self->plain), key);
    return Py_NewRef(value ? value : Py_None);
}

/* Whether the wrapper has a hot lane for this thread's open stage. It changes nothing. */
static int is_hot(Compiled *self, Call *call, PyObject *wrapper) {
    call->cursor = IS(wrapper, CURSOR) ? Py_NewRef(wrapper)
                                       : PyObject_GenericGetAttr(wrapper, name._pipestats);
    if (!call->cursor || !IS(call->cursor, CURSOR)) return 0;
    call->state = PyObject_GetAttr(self->threads, name.state);
    if (!call->state || !IS(call->state, STATE)) return 0;
    call->outer = Py_NewRef(GET(call->state, STATE_context));
    PyObject *lanes = GET(call->cursor, CURSOR_hot_lanes);
    call->lane = Py_XNewRef(PyDict_CheckExact(lanes) ? PyDict_GetItemWithError(lanes, call->outer) : NULL);
    return call->lane && IS(call->lane, LANE);
}

static int is_usual(Compiled *self, Call *call, PyObject *const *args, Py_ssize_t count) {
    if (!count || (self->job == NEXT && count > 1) || !is_hot(self, call, args[0])) return 0;
    /* The clock is looked up for each call, since tests replace it. */
    call->now = Py_XNewRef(PyDict_GetItemWithError(PyFunction_GET_GLOBALS(self->plain), name.now));
    PyObject *context = GET(call->lane, LANE_context);
    if (!call->now || !IS(context, CONTEXT)) return 0;
    call->index = Py_NewRef(self->job == NEXT ? GET(call->cursor, CURSOR_index)
                            : GET(call->cursor, CURSOR_keyed) != Py_True ? GET(context, CONTEXT_index)
                            : count > 1 ? args[1] : Py_None);
    return PyLong_CheckExact(call->index);
}

static int begin(Compiled *self, Call *call) {
    PyObject *lane = call->lane, *context = GET(lane, LANE_context);
    long long index;
    if (as_whole(call->index, &index) < 0) return -1;
    PyObject *next = PyLong_FromUnsignedLongLong((unsigned long long)index + 1);
    if (put(self->job == NEXT ? &PLACE(call->cursor, CURSOR_index) : &PLACE(context, CONTEXT_index), next) < 0
        || as_double(GET(call->state, STATE_nested_seconds), &call->nested) < 0
        || SET(call->state, STATE_context, Py_NewRef(context)) < 0
        || write_whole(GET(lane, LANE_index), 0, index) < 0 || read_clock(self, call, &call->start) < 0)
        return -1;
    return write_double(GET(lane, LANE_began), 0, call->start);
}

static PyObject *size_of(Compiled *self, Call *call) {
    PyObject *cls = (PyObject *)Py_TYPE(call->element);
    if (cls == self->ndarray) {
        PyObject *dtype = PyObject_GetAttr(call->element, name.dtype);
        if (!dtype) return NULL;
        int is_plain = dtype == GET(call->cursor, CURSOR_dtype);
        Py_DECREF(dtype);
        if (is_plain) return PyObject_GetAttr(call->element, name.nbytes);
    }
    PyObject *rule = PyObject_GetItem(GET(call->cursor, CURSOR_sizes), cls);
    PyObject *size = rule ? PyObject_CallOneArg(rule, call->element) : NULL;
    Py_XDECREF(rule);
    return size;
}

/* `args[0].method(*args[1:], end)`, where `args` has room for `end`. */
static int call_with_end(Call *call, PyObject *method, PyObject **args, size_t count) {
    if (!(args[count] = PyFloat_FromDouble(call->end))) return -1;
    PyObject *result = PyObject_VectorcallMethod(method, args, count + 1, NULL);
    Py_DECREF(args[count]);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static int record(Compiled *self, Call *call, PyObject *size) {
    PyObject *cursor = call->cursor, *lane = call->lane;
    long long at, limit, bytes;
    double after, nested;
    if (GET(cursor, CURSOR_has_extras) == Py_True) {
        PyObject *args[] = {cursor, lane, call->element, call->index, size, NULL};
        if (as_double(GET(cursor, CURSOR_extras_after), &after) < 0
            || (call->end - call->start > after && call_with_end(call, name.write_extras, args, 5) < 0))
            return -1;
    }
    if (as_whole(GET(lane, LANE_used), &at) < 0 || as_whole(GET(lane, LANE_limit), &limit) < 0) return -1;
    if (at >= limit) {
        PyObject *args[] = {lane, NULL};
        if (call_with_end(call, name.pause, args, 1) < 0 || as_whole(GET(lane, LANE_used), &at) < 0)
            return -1;
    }
    if (as_whole(size, &bytes) < 0 || as_double(GET(call->state, STATE_nested_seconds), &nested) < 0
        || write_whole(GET(lane, LANE_sizes), at, bytes) < 0
        || write_double(GET(lane, LANE_starts), at, call->start) < 0
        || write_double(GET(lane, LANE_ends), at, call->end) < 0
        || (nested != call->nested && write_double(GET(lane, LANE_inners), at, nested - call->nested) < 0)
        || write_whole(GET(lane, LANE_head), 1, at + 1) < 0)
        return -1;
    return SET(lane, LANE_used, PyLong_FromLongLong(at + 1));
}

static int leave(Compiled *self, Call *call) {
    SET(call->state, STATE_context, Py_NewRef(call->outer));
    return write_double(GET(call->lane, LANE_began), 0, 0.0);
}

static int run(Compiled *self, Call *call, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    double done;
    if (begin(self, call) < 0) return -1;
    PyObject *function = Py_NewRef(GET(call->cursor, CURSOR_function));
    call->element = PyObject_Vectorcall(function, args + 1, count - 1, keywords);
    Py_DECREF(function);
    if (!call->element || read_clock(self, call, &call->end) < 0) return -1;
    PyObject *size = size_of(self, call);
    int status = size ? record(self, call, size) : -1;
    Py_XDECREF(size);
    if (status < 0 || leave(self, call) < 0) return -1;
    if (GET(call->lane, LANE_nested) != Py_True) return 0;
    if (read_clock(self, call, &done) < 0) return -1;
    return SET(call->state, STATE_nested_seconds, PyFloat_FromDouble(call->nested + done - call->start));
}

/* The error is raised again, unless it only means that the element needs more than a quick size. */
static PyObject *after_error(Compiled *self, Call *call, PyObject *first) {
    PyObject *type, *error, *traceback, *failed = NULL, *result = NULL;
    PyErr_Fetch(&type, &error, &traceback);
    PyObject *make_frame = global(self, "_stage");
    PyObject *frame = leave(self, call) == 0 ? PyObject_CallNoArgs(make_frame) : NULL;
    if (frame && PyFrame_Check(frame)) {
        PyErr_Restore(type, error, traceback);
        PyTraceBack_Here((PyFrameObject *)frame);
        PyErr_Fetch(&type, &error, &traceback);
        PyErr_NormalizeException(&type, &error, &traceback);
        PyException_SetTraceback(error, traceback ? traceback : Py_None);
        failed = PyObject_CallMethod(call->cursor, "has_failed", "O(OO)OOddd", error, call->index,
                                     first, call->lane, call->state, call->start, call->end, call->nested);
    }
    if (failed == Py_False && call->element)
        result = PyObject_CallMethod(call->cursor, "finish", "OOOOddd", call->element, call->index,
                                     call->lane, call->state, call->start, call->end, call->nested);
    else if (!PyErr_Occurred())
        PyErr_Restore(Py_XNewRef(type), Py_XNewRef(error), Py_XNewRef(traceback));
    Py_DECREF(make_frame), Py_XDECREF(frame), Py_XDECREF(failed);
    Py_XDECREF(type), Py_XDECREF(error), Py_XDECREF(traceback);
    return result;
}

/* `hot_stage(patch, instance, owner)`, or NULL with no error if the stage isn't hot. */
static PyObject *hot_stage(Compiled *self, Call *call, PyObject *const *args, Py_ssize_t count) {
    PyObject *stages = count > 1 ? PyObject_GetAttr(args[0], name.stages) : NULL;
    PyObject *id = stages && PyDict_CheckExact(stages) ? PyLong_FromVoidPtr(args[1]) : NULL;
    PyObject *stage = Py_XNewRef(id ? PyDict_GetItemWithError(stages, id) : NULL);
    Py_XDECREF(stages), Py_XDECREF(id);
    if (stage && !is_hot(self, call, stage)) Py_CLEAR(stage);
    return stage;
}

/* NULL with no error means that the call is left to the Python function. */
static PyObject *if_usual(Compiled *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    Call call = {0};
    PyObject *result = self->job == FIND ? hot_stage(self, &call, args, count) : NULL;
    if (self->job != FIND && is_usual(self, &call, args, count) && !Py_EnterRecursiveCall("")) {
        result = run(self, &call, args, count, keywords) == 0
            ? Py_NewRef(call.element) : after_error(self, &call, count > 1 ? args[1] : Py_None);
        Py_LeaveRecursiveCall();
    } else if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_AttributeError))
        PyErr_Clear(); /* A thread has no state before its first call. */
    Py_XDECREF(call.cursor), Py_XDECREF(call.state), Py_XDECREF(call.lane), Py_XDECREF(call.outer);
    Py_XDECREF(call.index), Py_XDECREF(call.now), Py_XDECREF(call.element);
    return result;
}

/* Through this pointer `if_usual` isn't inlined, so a recursive stage takes no more of the stack. */
static PyObject *(*volatile attempt)(Compiled *, PyObject *const *, Py_ssize_t, PyObject *) = if_usual;

static PyObject *measured(PyObject *self, PyObject *const *args, size_t flagged, PyObject *keywords) {
    PyObject *result = attempt((Compiled *)self, args, PyVectorcall_NARGS(flagged), keywords);
    if (result || PyErr_Occurred()) return result;
    return PyObject_Vectorcall(((Compiled *)self)->plain, args, flagged, keywords);
}

/* The rest makes `measured` pass for the Python function: it binds, pickles by name, and has
 * its attributes. */

static PyObject *bind(PyObject *self, PyObject *instance, PyObject *owner) {
    return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

static PyObject *attribute(PyObject *self, PyObject *key) {
    PyObject *value = PyObject_GenericGetAttr(self, key);
    if (value || !PyErr_ExceptionMatches(PyExc_AttributeError)) return value;
    PyErr_Clear();
    return PyObject_GetAttr(((Compiled *)self)->plain, key);
}

static PyObject *reduce(PyObject *self, PyObject *unused) {
    return PyObject_GetAttrString(self, "__qualname__");
}

static int find_offsets(Compiled *self) {
    for (int i = 0; i < SLOT_COUNT; i++) {
        PyObject *cls = PyTuple_GetItem(self->classes, slots[i].owner);
        PyObject *slot = cls ? PyObject_GetAttrString(cls, slots[i].name) : NULL;
        if (!slot) return -1;
        PyMemberDef *member = Py_IS_TYPE(slot, &PyMemberDescr_Type) && (PyObject *)PyDescr_TYPE(slot) == cls
            ? ((PyMemberDescrObject *)slot)->d_member : NULL;
        Py_DECREF(slot);
        if (!member || member->type != T_OBJECT_EX) {
            PyErr_Format(PyExc_AttributeError, "%s is not among the slots of %R", slots[i].name, cls);
            return -1;
        }
        self->offsets[i] = member->offset;
    }
    return 0;
}

static PyObject *create(PyTypeObject *cls, PyObject *args, PyObject *keywords) {
    PyObject *plain, *classes;
    int job;
    if (!PyArg_ParseTuple(args, "O!iO!", &PyFunction_Type, &plain, &job, &PyTuple_Type, &classes))
        return NULL;
    Compiled *self = (Compiled *)cls->tp_alloc(cls, 0);
    if (!self) return NULL;
    self->vectorcall = measured, self->job = job;
    self->plain = Py_NewRef(plain), self->classes = Py_NewRef(classes);
    self->threads = global(self, "thread_local"), self->ndarray = global(self, "ndarray");
    /* The program may have replaced the clock already. */
    PyObject *now = global(self, "now");
    int is_real = PyCFunction_Check(now) && !strcmp(((PyCFunctionObject *)now)->m_ml->ml_name, "perf_counter");
    self->perf_counter = Py_NewRef(is_real ? now : Py_None);
    Py_DECREF(now);
    if (find_offsets(self) < 0) Py_CLEAR(self);
    return (PyObject *)self;
}

static void destroy(PyObject *object) {
    Compiled *self = (Compiled *)object;
    if (self->weak_references) PyObject_ClearWeakRefs(object);
    Py_DECREF(self->plain), Py_DECREF(self->classes);
    Py_DECREF(self->threads), Py_DECREF(self->ndarray), Py_DECREF(self->perf_counter);
    Py_TYPE(object)->tp_free(object);
}

static PyMethodDef methods[] = {{"__reduce__", reduce, METH_NOARGS}, {NULL}};
static PyMemberDef members[] = {{"__wrapped__", T_OBJECT, offsetof(Compiled, plain), READONLY}, {NULL}};

static PyTypeObject CompiledType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pipestats.wrap._hot_path.Compiled",
    .tp_basicsize = sizeof(Compiled),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR,
    .tp_vectorcall_offset = offsetof(Compiled, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_descr_get = bind,
    .tp_getattro = attribute,
    .tp_methods = methods,
    .tp_members = members,
    .tp_weaklistoffset = offsetof(Compiled, weak_references),
    .tp_new = create,
    .tp_dealloc = destroy,
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_hot_path", .m_size = -1};

PyMODINIT_FUNC PyInit__hot_path(void) {
    NAMES(INTERN)
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddType(module, &CompiledType) < 0) Py_CLEAR(module);
    return module;
}
