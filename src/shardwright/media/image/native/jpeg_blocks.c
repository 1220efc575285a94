/* The fast path for common JPEGs: check every block, decode only the blocks of a crop and resize
 * it, or add restart markers. It also checks and decodes plain PNGs.
 *
 * A block can only be found by walking the Huffman codes since the last restart marker, and
 * libjpeg-turbo walks no faster than it decodes. For any unusual or damaged file the functions
 * decline, and the caller lets libjpeg-turbo judge it.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "This fast path needs a little-endian machine. Shardwright works without it."
#endif

#define INLINE static inline __attribute__((always_inline))
#if defined(__x86_64__) && defined(__GLIBC__)
#define FOR_EACH_PROCESSOR __attribute__((target_clones("arch=x86-64-v3", "default")))
#else
#define FOR_EACH_PROCESSOR __attribute__((noinline))
#endif

INLINE size_t least(size_t a, size_t b) { return a < b ? a : b; }

INLINE size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }

/* Each builds on those before it. */
#include "tables.h"
#include "huffman.h"
#include "exif.h"
#include "markers.h"
#include "walk.h"
#include "pixels.h"
#include "pixels_avx2.h"
#include "crop.h"
#include "resize.h"
#include "restarts.h"
#include "inflate.h"
#include "png.h"

typedef struct {
    Jpeg *jpeg;
    Scan scan;
    bool out_of_memory;
} File;

/* Whatever it answers, `close_file` must follow. */
static bool open_header(File *file, const uint8_t *data, size_t size) {
    Jpeg *jpeg = malloc(sizeof *jpeg);
    *file = (File){.jpeg = jpeg, .out_of_memory = !jpeg};
    return jpeg && read_header(jpeg, data, data + size);
}

static bool open_scan(File *file, const uint8_t *data, size_t size) {
    const Jpeg *jpeg = file->jpeg;
    size_t columns = divide_up(jpeg->width, 8 * jpeg->across);
    size_t units = columns * divide_up(jpeg->height, 8 * jpeg->down);
    size_t interval = jpeg->restart_interval ? (size_t)jpeg->restart_interval : units;
    size_t intervals = divide_up(units, interval);
    /* A block is at least two bits, so a false size cannot make us allocate much. */
    if (units * jpeg->blocks / 4 > size) return false;
    uint8_t *stream = malloc(size + PADDING);
    size_t *starts = malloc((intervals + 1) * sizeof *starts);
    file->scan = (Scan){columns, units, interval, stream, starts};
    file->out_of_memory = !stream || !starts;
    return !file->out_of_memory && unescape(jpeg->scan, data + size, stream, starts, intervals);
}

static bool open_file(File *file, const uint8_t *data, size_t size) {
    return open_header(file, data, size) && open_scan(file, data, size);
}

static void close_file(File *file) {
    free(file->jpeg);
    free((void *)file->scan.stream);
    free((void *)file->scan.starts);
}

static PyObject *check(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const uint8_t *data;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "y#", &data, &size)) return NULL;
    PyThreadState *state = PyEval_SaveThread();
    File file;
    bool valid = open_file(&file, data, size) && check_scan(file.jpeg, &file.scan);
    close_file(&file);
    PyEval_RestoreThread(state);
    return PyBool_FromLong(valid);
}

static PyObject *decode(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const uint8_t *data;
    Py_ssize_t size;
    int left, top, right, bottom, shrink = 1, portable = 0;
    Py_buffer out;
    if (!PyArg_ParseTuple(arguments, "y#(iiii)w*|ip", &data, &size, &left, &top, &right, &bottom,
                          &out, &shrink, &portable))
        return NULL;
    PyObject *result = NULL;
    if (shrink != 1 && shrink != 2 && shrink != 4 && shrink != 8) {
        PyErr_SetString(PyExc_ValueError, "shrink must be 1, 2, 4 or 8");
    } else if (left < 0 || top < 0 || left >= right || top >= bottom ||
               (uint64_t)out.len != (uint64_t)3 * (right - left) * (bottom - top)) {
        PyErr_SetString(PyExc_ValueError, "the box is empty, or the output is not of its size");
    } else {
        PyThreadState *state = PyEval_SaveThread();
        File file;
        Box box = {left, top, right, bottom};
        bool valid = open_file(&file, data, size) &&
                     decode_box(file.jpeg, &file.scan, box, shrink, portable, out.buf);
        close_file(&file);
        PyEval_RestoreThread(state);
        result = PyBool_FromLong(valid);
    }
    PyBuffer_Release(&out);
    return result;
}

/* One image of `decode_crops`. With a `shrink` of 0, `data` is already the pixels of the box. */
typedef struct {
    Py_buffer data, out;
    int box[4], shrink;
    Resizing how;
    Image target;
    bool done;
} Task;

static bool parse_task(PyObject *given, Task *task) {
    int *box = task->box;
    double *edges = task->how.edges;
    if (!PyArg_Parse(given, "(y*(iiii)i(dddd)ppw*(ii))", &task->data, box, box + 1, box + 2,
                     box + 3, &task->shrink, edges, edges + 1, edges + 2, edges + 3,
                     &task->how.flip, &task->how.antialias, &task->out, &task->target.height,
                     &task->target.width))
        return false;
    task->target.pixels = task->out.buf;
    int64_t width = (int64_t)box[2] - box[0], height = (int64_t)box[3] - box[1];
    int shrink = task->shrink;
    if (box[0] >= 0 && box[1] >= 0 && 0 <= edges[0] && edges[0] < edges[2] && edges[2] <= width &&
        0 <= edges[1] && edges[1] < edges[3] && edges[3] <= height && width < 1 << 28 &&
        (shrink ? shrink == 1 || shrink == 2 || shrink == 4 || shrink == 8
                : task->data.len == 3 * width * height) &&
        task->target.width > 0 && task->target.height > 0 &&
        (uint64_t)task->out.len == (uint64_t)3 * task->target.width * task->target.height)
        return true;
    PyErr_SetString(PyExc_ValueError, "an image is not of its size, or the edges lie outside it");
    return false;
}

/* The header of the last JPEG of a batch. The frames of one camera all have the same, and making its
 * tables is a fifth of the work for a small one. */
typedef struct {
    Jpeg *jpeg;
    const uint8_t *data; /* It is NULL unless `jpeg` has been read from there. */
    size_t size;
} LastHeader;

static bool read_next_header(LastHeader *last, const uint8_t *data, size_t size) {
    if (last->data && last->size <= size && !memcmp(last->data, data, last->size)) {
        last->jpeg->scan = data + last->size;
        return true;
    }
    last->data = NULL;
    if (!last->jpeg) last->jpeg = malloc(sizeof *last->jpeg);
    if (!last->jpeg || !read_header(last->jpeg, data, data + size)) return false;
    *last = (LastHeader){last->jpeg, data, last->jpeg->scan - data};
    return true;
}

/* Fills `out` with the 8-bit RGB pixels in a box of a JPEG or a PNG. */
static bool decode_rgb(const uint8_t *data, size_t size, Box box, int shrink, bool is_whole,
                       LastHeader *last, uint8_t *out) {
    if (is_png(data, size)) return shrink == 1 && decode_png(data, size, &box, is_whole, 3, 1, out);
    if (!read_next_header(last, data, size)) return false;
    File file = {.jpeg = last->jpeg};
    bool done = open_scan(&file, data, size) &&
                (!is_whole || ((size_t)file.jpeg->width == box.right &&
                               (size_t)file.jpeg->height == box.bottom)) &&
                decode_box(file.jpeg, &file.scan, box, shrink, false, out);
    file.jpeg = NULL;
    close_file(&file);
    return done;
}

static bool run_task(const Task *task, LastHeader *last) {
    Box box = {task->box[0], task->box[1], task->box[2], task->box[3]};
    Image crop = {task->data.buf, box.right - box.left, box.bottom - box.top};
    if (!task->shrink) return resize_image(crop, &task->how, task->target);
    crop.pixels = malloc((size_t)3 * crop.width * crop.height);
    bool done = crop.pixels &&
                decode_rgb(task->data.buf, task->data.len, box, task->shrink, false, last,
                           crop.pixels) &&
                resize_image(crop, &task->how, task->target);
    free(crop.pixels);
    return done;
}

/* It takes many images at once, since threads lose time whenever they compete for the GIL. */
static PyObject *decode_crops(PyObject *Py_UNUSED(module), PyObject *list) {
    Py_ssize_t count = PyList_Size(list), parsed = 0;
    if (count < 0) return NULL;
    Task *tasks = calloc(count + 1, sizeof *tasks);
    if (!tasks) return PyErr_NoMemory();
    while (parsed < count && parse_task(PyList_GetItem(list, parsed), tasks + parsed)) parsed++;
    PyObject *result = parsed == count ? PyList_New(count) : NULL;
    if (result) {
        PyThreadState *state = PyEval_SaveThread();
        LastHeader last = {0};
        for (Py_ssize_t k = 0; CAN_RESIZE && k < count; k++)
            tasks[k].done = run_task(tasks + k, &last);
        free(last.jpeg);
        PyEval_RestoreThread(state);
    }
    for (Py_ssize_t k = 0; k < count; k++) {
        if (result) PyList_SetItem(result, k, PyBool_FromLong(tasks[k].done));
        PyBuffer_Release(&tasks[k].data);
        PyBuffer_Release(&tasks[k].out);
    }
    free(tasks);
    return result;
}

typedef bool (*FileFunction)(const uint8_t *data, size_t size, Py_ssize_t number, void *context);

/* Returns a list of what `function` says of each file. It releases the GIL once for all of them. */
static PyObject *map_files(PyObject *list, FileFunction function, void *context) {
    Py_ssize_t count = PyList_Size(list), held = 0;
    if (count < 0) return NULL;
    struct {
        Py_buffer data;
        bool answer;
    } *files = calloc(count + 1, sizeof *files);
    if (!files) return PyErr_NoMemory();
    while (held < count &&
           !PyObject_GetBuffer(PyList_GetItem(list, held), &files[held].data, PyBUF_SIMPLE))
        held++;
    PyObject *result = held == count ? PyList_New(count) : NULL;
    if (result) {
        PyThreadState *state = PyEval_SaveThread();
        for (Py_ssize_t k = 0; k < count; k++)
            files[k].answer = function(files[k].data.buf, files[k].data.len, k, context);
        PyEval_RestoreThread(state);
    }
    for (Py_ssize_t k = 0; k < held; k++) {
        if (result) PyList_SetItem(result, k, PyBool_FromLong(files[k].answer));
        PyBuffer_Release(&files[k].data);
    }
    free(files);
    return result;
}

typedef struct {
    int check_pixels;
    Py_ssize_t short_side; /* It is 0 if there is no limit. */
} Checking;

/* Python lets one huge image through at a time, and knows the limits of other decoders. */
static bool is_usual_size(size_t width, size_t height, const Checking *how) {
    enum { MOST_PIXELS = 32000000, LONGEST_SIDE = 65500 };
    return width * height <= MOST_PIXELS && width <= LONGEST_SIDE && height <= LONGEST_SIDE &&
           (!how->short_side || least(width, height) <= (size_t)how->short_side);
}

static bool check_jpeg(const uint8_t *data, size_t size, const Checking *how) {
    File file;
    bool valid = open_header(&file, data, size) && !file.jpeg->may_be_turned &&
                 is_usual_size(file.jpeg->width, file.jpeg->height, how) &&
                 (how->check_pixels ? open_scan(&file, data, size) && check_scan(file.jpeg, &file.scan)
                                    : file.jpeg->scan <= data + size - 2 &&
                                          load16(data + size - 2) == 0xFFD9);
    close_file(&file);
    return valid;
}

static bool check_image(const uint8_t *data, size_t size, Py_ssize_t number, void *context) {
    const Checking *how = context;
    Png png;
    if (!is_png(data, size)) return check_jpeg(data, size, how);
    return open_png(&png, data, size) && is_usual_size(png.width, png.height, how) &&
           check_png(&png, how->check_pixels);
}

static PyObject *check_images(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *list;
    Checking how = {.check_pixels = true};
    if (!PyArg_ParseTuple(arguments, "O|pn", &list, &how.check_pixels, &how.short_side)) return NULL;
    return map_files(list, check_image, &how);
}

static PyObject *resize_bicubic(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer given, out;
    Image in, target;
    if (!PyArg_ParseTuple(arguments, "y*(ii)w*(ii)", &given, &in.width, &in.height, &out,
                          &target.width, &target.height))
        return NULL;
    in.pixels = given.buf;
    target.pixels = out.buf;
    PyObject *result = NULL;
    if (is_of_size(in, given.len) && is_of_size(target, out.len)) {
        PyThreadState *state = PyEval_SaveThread();
        bool done = resize_whole_bicubic(in, target);
        PyEval_RestoreThread(state);
        result = PyBool_FromLong(done);
    } else {
        PyErr_SetString(PyExc_ValueError, "an image is not of its size");
    }
    PyBuffer_Release(&given);
    PyBuffer_Release(&out);
    return result;
}

typedef struct {
    Py_buffer out; /* An array of [images, height, width, channels]. */
    LastHeader last;
} Decoding;

static bool decode_one_image(const uint8_t *data, size_t size, Py_ssize_t number, void *context) {
    Decoding *batch = context;
    const Py_buffer *array = &batch->out;
    Box box = {0, 0, array->shape[2], array->shape[1]};
    uint8_t *pixels = (uint8_t *)array->buf + number * (array->len / array->shape[0]);
    if (array->shape[3] == 3 && array->itemsize == 1)
        return decode_rgb(data, size, box, 1, true, &batch->last, pixels);
    return decode_png(data, size, &box, true, least(array->shape[3], 5), array->itemsize, pixels);
}

static PyObject *decode_images(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *list, *array, *result = NULL;
    Decoding batch = {0};
    if (!PyArg_ParseTuple(arguments, "O!O", &PyList_Type, &list, &array) ||
        PyObject_GetBuffer(array, &batch.out, PyBUF_CONTIG))
        return NULL;
    if (batch.out.ndim == 4 && batch.out.len && batch.out.shape[0] == PyList_Size(list))
        result = map_files(list, decode_one_image, &batch);
    else
        PyErr_SetString(PyExc_ValueError, "the output must be [images, height, width, channels]");
    PyBuffer_Release(&batch.out);
    free(batch.last.jpeg);
    return result;
}

static PyObject *add_restarts(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const uint8_t *data;
    Py_ssize_t size;
    unsigned short spacing;
    if (!PyArg_ParseTuple(arguments, "y#H", &data, &size, &spacing)) return NULL;
    PyThreadState *state = PyEval_SaveThread();
    File file;
    uint8_t *out = NULL;
    ptrdiff_t written = 0;
    if (open_file(&file, data, size)) {
        size_t scan_size = file.scan.starts[divide_up(file.scan.units, file.scan.interval)];
        size_t interval = least(1 + (uint64_t)spacing * file.scan.units / (scan_size + 1), 0xFFFF);
        written = write_restarts(file.jpeg, &file.scan, data, size, interval, &out);
    }
    close_file(&file);
    PyEval_RestoreThread(state);
    /* What is stored must not depend on the memory at hand. */
    PyObject *result = file.out_of_memory || written < 0 ? PyErr_NoMemory()
                       : written ? PyBytes_FromStringAndSize((const char *)out, written)
                                 : Py_NewRef(Py_None);
    free(out);
    return result;
}

static PyMethodDef methods[] = {{"check", check, METH_VARARGS, NULL},
                                {"decode", decode, METH_VARARGS, NULL},
                                {"decode_crops", decode_crops, METH_O, NULL},
                                {"decode_images", decode_images, METH_VARARGS, NULL},
                                {"check_images", check_images, METH_VARARGS, NULL},
                                {"resize_bicubic", resize_bicubic, METH_VARARGS, NULL},
                                {"add_restarts", add_restarts, METH_VARARGS, NULL},
                                {0}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_jpeg_blocks",
                                    .m_methods = methods};

PyMODINIT_FUNC PyInit__jpeg_blocks(void) {
    make_crc_tables();
    return PyModule_Create(&module);
}
