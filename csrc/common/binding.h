// What the extension modules share in facing Python.
#pragma once

#include <Python.h>

#include <cstring>
#include <memory>
#include <new>
#include <stdexcept>
#include <typeinfo>
#include <vector>

// A 2-D array, held for as long as this object lives.
class Matrix {
 public:
  Matrix() = default;
  Matrix(const Matrix&) = delete;
  ~Matrix() {
    if (view.obj) PyBuffer_Release(&view);
  }

  // Returns false with an exception set unless the array is aligned and has one of the formats.
  bool open(PyObject* array, int flags, const char* formats = "fd") {
    if (PyObject_GetBuffer(array, &view, flags | PyBUF_FORMAT) < 0) return false;
    // NumPy keeps a byte order that was spelled out, even if it is the machine's own.
    const bool is_spelled =
        PY_LITTLE_ENDIAN && (!strcmp(view.format, "<f") || !strcmp(view.format, "<d"));
    format = view.format[is_spelled];
    const bool is_plain = is_spelled || strlen(view.format) == 1;
    if (view.ndim == 2 && is_plain && strchr(formats, format)) return true;
    PyErr_Format(PyExc_ValueError, "expected an aligned 2-D array of one of %s", formats);
    return false;
  }

  bool open_output(PyObject* array, const char* formats = "fd") {
    return open(array, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE, formats);
  }

  // One number for each row, or None.
  bool open_weights(PyObject* array) {
    return array == Py_None || open(array, PyBUF_C_CONTIGUOUS, "d");
  }
  const double* weights_for(Py_ssize_t n_rows) const {
    if (view.obj) require_shape(n_rows, 1);
    return static_cast<const double*>(view.buf);
  }

  void require_shape(Py_ssize_t n_rows, Py_ssize_t n_columns) const {
    if (view.shape[0] != n_rows || view.shape[1] != n_columns) {
      throw std::invalid_argument("an array has the wrong shape");
    }
  }

  bool is_double() const { return view.itemsize == sizeof(double); }

  // Calls use() with the data as a pointer to float or to double.
  template <class Use>
  void with_numbers(Use&& use) const {
    is_double() ? use(static_cast<double*>(view.buf)) : use(static_cast<float*>(view.buf));
  }

  Py_buffer view{};
  char format = 0;
};

// For the "O&" of PyArg_ParseTuple: a record of records.h, from its bytes.
template <class Record>
int parse_record(PyObject* bytes, void* record) {
  char* data;
  Py_ssize_t size;
  if (PyBytes_AsStringAndSize(bytes, &data, &size) < 0) return 0;
  if (size != sizeof(Record)) {
    PyErr_SetString(PyExc_ValueError, "a record has the wrong size");
    return 0;
  }
  memcpy(record, data, sizeof(Record));
  return 1;
}

template <class T>
PyObject* as_bytes(const std::vector<T>& items) {
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(items.data()),
                                   items.size() * sizeof(T));
}

// Hands an object to Python, which deletes it in time.
template <class T>
PyObject* to_capsule(std::unique_ptr<T> object) {
  PyObject* capsule = PyCapsule_New(object.get(), typeid(T).name(), [](PyObject* ended) {
    delete static_cast<T*>(PyCapsule_GetPointer(ended, typeid(T).name()));
  });
  if (capsule) object.release();
  return capsule;
}

// For "O&": the object behind a capsule that to_capsule made.
template <class T>
int parse_capsule(PyObject* capsule, void* pointer) {
  return bool(*static_cast<T**>(pointer) =
                  static_cast<T*>(PyCapsule_GetPointer(capsule, typeid(T).name())));
}

// Thrown when a call into Python has failed, and has set an exception.
struct PythonError {};

struct Release {
  void operator()(PyObject* object) const { Py_DecRef(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;
inline Owned own(PyObject* object) { return object ? Owned(object) : throw PythonError(); }

// Returns false with a Python exception set if `work` threw.
template <class Work>
bool run(Work&& work) {
  try {
    work();
    return true;
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const PythonError&) {
  }
  return false;
}

// The same, while other Python threads run too.
template <class Work>
bool run_unlocked(Work&& work) {
  struct Unlocked {
    PyThreadState* thread = PyEval_SaveThread();
    ~Unlocked() { PyEval_RestoreThread(thread); }
  };
  return run([&] {
    const Unlocked unlocked;
    work();
  });
}

// For a module's slots. Nothing here relies on the interpreter's lock.
#ifdef Py_GIL_DISABLED
#define FREE_THREADED {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#else
#define FREE_THREADED
#endif
