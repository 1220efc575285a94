/* Reads many small files in one call, without the GIL. In Python each file takes five system
 * calls, and threads lose more time by passing the GIL around at each than the calls take.
 *
 * It declines a file that is missing, unreadable or changed, and Python then names the fault.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

typedef struct {
    PyObject *encoded_path, *content;
    const char *path;
    char *out;
    long long offset; /* It is -1 for a whole file. */
    Py_ssize_t size;
    unsigned long long version;
    bool done;
} Request;

static uint64_t nanoseconds(struct timespec time) {
    return (uint64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

/* The version is that of local.py. It is taken last, so that it covers what was read. */
static bool fill(const Request *request, int descriptor) {
    off_t start = request->offset < 0 ? 0 : request->offset;
    for (Py_ssize_t done = 0, more; done < request->size; done += more) {
        more = pread(descriptor, request->out + done, request->size - done, start + done);
        if (more <= 0) return false;
    }
    struct stat status;
    return !fstat(descriptor, &status) && S_ISREG(status.st_mode) &&
           (request->offset >= 0 || status.st_size == request->size) &&
           nanoseconds(status.st_mtim) + nanoseconds(status.st_ctim) == request->version;
}

static void fill_all(Request *requests, Py_ssize_t count, volatile int64_t *place) {
    int descriptor = -1;
    for (Py_ssize_t k = 0; k < count; k++) {
        *place = k;
        /* The members of an archive share its descriptor. */
        if (!k || strcmp(requests[k].path, requests[k - 1].path)) {
            if (descriptor >= 0) close(descriptor);
            descriptor = open(requests[k].path, O_RDONLY | O_CLOEXEC);
        }
        requests[k].done = descriptor >= 0 && fill(requests + k, descriptor);
    }
    if (descriptor >= 0) close(descriptor);
}

static bool parse_request(PyObject *given, Request *request) {
    if (!PyArg_Parse(given, "(O&LnK)", PyUnicode_FSConverter, &request->encoded_path,
                     &request->offset, &request->size, &request->version))
        return false;
    request->path = PyBytes_AsString(request->encoded_path);
    request->content = PyBytes_FromStringAndSize(NULL, request->size);
    if (request->content) request->out = PyBytes_AsString(request->content);
    return request->content;
}

static PyObject *read_all(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *list, *result = NULL;
    Py_buffer place;
    if (!PyArg_ParseTuple(arguments, "O!w*", &PyList_Type, &list, &place)) return NULL;
    Py_ssize_t count = PyList_Size(list), parsed = 0;
    Request *requests = calloc(count + 1, sizeof *requests);
    if (!requests) {
        PyErr_NoMemory();
    } else if (place.len != sizeof(int64_t)) {
        PyErr_SetString(PyExc_ValueError, "the place must be one 64-bit integer");
    } else {
        while (parsed < count && parse_request(PyList_GetItem(list, parsed), requests + parsed))
            parsed++;
        result = parsed == count ? PyList_New(count) : NULL;
    }
    if (result) {
        PyThreadState *state = PyEval_SaveThread();
        fill_all(requests, count, place.buf);
        PyEval_RestoreThread(state);
    }
    for (Py_ssize_t k = 0; requests && k < count; k++) {
        PyObject *found = requests[k].done ? requests[k].content : Py_None;
        if (result) PyList_SetItem(result, k, Py_NewRef(found));
        Py_XDECREF(requests[k].encoded_path);
        Py_XDECREF(requests[k].content);
    }
    free(requests);
    PyBuffer_Release(&place);
    return result;
}

static PyMethodDef methods[] = {{"read_all", read_all, METH_VARARGS, NULL}, {0}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_small_files",
                                    .m_methods = methods};

PyMODINIT_FUNC PyInit__small_files(void) { return PyModule_Create(&module); }
