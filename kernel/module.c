/* anyrec.imaging._kernel: a slice of a batch in one call, with the GIL released throughout. See _kernel.pyi. */
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernel.h"

enum { LONGEST_SIDE = 65535 };

typedef struct {
    Py_buffer file, out;
    Step step;
    int vouched;
    bool done;
} Job;

static PyObject *measure(PyObject *module, PyObject *file) {
    char *data;
    Py_ssize_t size;
    Header header;
    if (PyBytes_AsStringAndSize(file, &data, &size) < 0) return NULL;
    if (!read_header((const uint8_t *)data, size, &header)) Py_RETURN_NONE;
    return Py_BuildValue("iiii", header.height, header.width, header.components, header.has_exif);
}

static bool is_side(int length) { return length > 0 && length <= LONGEST_SIDE; }

static bool fits(Step step, Py_ssize_t out_size) {
    return step.top >= 0 && step.left >= 0 && is_side(step.height) && is_side(step.width) && is_side(step.new_height) &&
           is_side(step.new_width) && out_size == (Py_ssize_t)step.new_height * step.new_width * 3;
}

static PyObject *decode_all(PyObject *module, PyObject *list) {
    Py_ssize_t count = PyList_Size(list), parsed = 0;
    if (count < 0) return NULL;
    Job *jobs = PyMem_Calloc(count, sizeof *jobs);
    if (!jobs) return PyErr_NoMemory();
    for (; parsed < count; parsed++) {
        Job *job = jobs + parsed;
        Step *step = &job->step;
        if (!PyArg_ParseTuple(PyList_GetItem(list, parsed), "y*w*(iiiiiip)p", &job->file, &job->out, &step->top, &step->left,
                              &step->height, &step->width, &step->new_height, &step->new_width, &step->flip,
                              &job->vouched))
            break;
    }
    PyObject *results = parsed == count ? PyList_New(count) : NULL;
    if (results) {
        Py_BEGIN_ALLOW_THREADS
        for (Job *job = jobs; job < jobs + count; job++)
            job->done = fits(job->step, job->out.len) &&
                        decode(job->file.buf, job->file.len, job->step, job->vouched, job->out.buf);
        Py_END_ALLOW_THREADS
    }
    for (Py_ssize_t i = 0; i < parsed; i++) {
        if (results) PyList_SetItem(results, i, PyBool_FromLong(jobs[i].done));
        PyBuffer_Release(&jobs[i].file);
        PyBuffer_Release(&jobs[i].out);
    }
    PyMem_Free(jobs);
    return results;
}

static PyMethodDef methods[] = {{"measure", measure, METH_O, NULL}, {"decode", decode_all, METH_O, NULL}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModuleDef_Init(&definition); }
