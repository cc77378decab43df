// What the extension modules share in facing Python.
#pragma once

#include <Python.h>

#include <cstring>
#include <memory>
#include <new>
#include <tuple>
#include <type_traits>
#include <typeinfo>
#include <utility>
#include <vector>

#include "common/helpers.h"
#include "common/span.h"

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

  void require_shape(Py_ssize_t n_rows, Py_ssize_t n_columns) const {
    require(view.shape[0] == n_rows && view.shape[1] == n_columns, "an array has the wrong shape");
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

// Lets other Python threads run for as long as it lives.
struct Unlocked {
  PyThreadState* thread = PyEval_SaveThread();
  ~Unlocked() { PyEval_RestoreThread(thread); }
};

template <class Work>
bool run_unlocked(Work&& work) {
  return run([&] {
    const Unlocked unlocked;
    work();
  });
}

// ---- Plain C++ functions as Python functions ----

// Holds one argument for the length of a call. A number comes from a Python number, a record from
// its bytes, and any other object from its capsule.
template <class T>
class Argument {
 public:
  explicit Argument(PyObject* object) {
    if constexpr (std::is_integral_v<T>) {
      value = T(PyLong_AsLongLong(object));
    } else if constexpr (std::is_floating_point_v<T>) {
      value = PyFloat_AsDouble(object);
    } else if constexpr (kIsValue) {
      parse_record<T>(object, &value);
    } else {
      parse_capsule<T>(object, &value);
    }
    if (PyErr_Occurred()) throw PythonError();
  }

  T& get() {
    if constexpr (kIsValue) {
      return value;
    } else {
      return *value;
    }
  }

 private:
  static constexpr bool kIsValue = std::is_trivially_copyable_v<T>;
  std::conditional_t<kIsValue, T, T*> value{};
};

// A span comes from a contiguous array of any shape, or from None if it is empty.
template <class T>
class Argument<Span<T>> {
 public:
  explicit Argument(PyObject* object) {
    if (object == Py_None) return;
    const int flags = PyBUF_C_CONTIGUOUS | (std::is_const_v<T> ? 0 : PyBUF_WRITABLE);
    if (PyObject_GetBuffer(object, &array.view, flags) < 0) throw PythonError();
    const bool is_aligned = !array.view.len || uintptr_t(array.view.buf) % alignof(T) == 0;
    require(array.view.itemsize == sizeof(T) && is_aligned, "an array has the wrong type");
  }

  Span<T> get() const { return {static_cast<T*>(array.view.buf), array.view.len / sizeof(T)}; }

 private:
  Matrix array;
};

template <>
class Argument<Matrix> {
 public:
  explicit Argument(PyObject* object) {
    if (!matrix.open(object, PyBUF_STRIDES)) throw PythonError();
  }

  const Matrix& get() const { return matrix; }

 private:
  Matrix matrix;
};

// A matrix that is contiguous and can be written to.
struct Output : Matrix {};

template <>
class Argument<Output> {
 public:
  explicit Argument(PyObject* object) {
    if (!matrix.open_output(object)) throw PythonError();
  }

  const Output& get() const { return matrix; }

 private:
  Output matrix;
};

inline Owned to_python(Size number) { return own(PyLong_FromUnsignedLongLong(number)); }

template <class T>
Owned to_python(const std::vector<T>& items) {
  return own(as_bytes(items));
}

template <class T>
Owned to_python(std::unique_ptr<T> object) {
  return own(to_capsule(std::move(object)));
}

template <class... Items>
Owned to_python(std::tuple<Items...> items) {
  const auto pack = [](Items&... item) {
    return own(PyTuple_Pack(sizeof...(Items), to_python(std::move(item)).get()...));
  };
  return std::apply(pack, items);
}

template <class Result, class... Parameters, size_t... Places>
Owned call_unlocked(Result (*function)(Parameters...), PyObject* arguments,
                    std::index_sequence<Places...>) {
  require(PyTuple_Size(arguments) == sizeof...(Parameters), "the number of arguments is wrong");
  std::tuple<Argument<std::decay_t<Parameters>>...> held(PyTuple_GetItem(arguments, Places)...);
  const auto call = [&] {
    const Unlocked unlocked;
    return function(std::get<Places>(held).get()...);
  };
  if constexpr (std::is_void_v<Result>) {
    call();
    return own(Py_BuildValue(""));
  } else {
    return to_python(call());
  }
}

template <class Result, class... Parameters>
Owned call_unlocked(Result (*function)(Parameters...), PyObject* arguments) {
  return call_unlocked(function, arguments, std::index_sequence_for<Parameters...>());
}

template <auto Function>
PyObject* bound(PyObject*, PyObject* arguments) {
  Owned result;
  run([&] { result = call_unlocked(Function, arguments); });
  return result.release();
}

// An entry in a module's list of methods. Other Python threads run while the function does.
#define BIND(function) {#function, bound<function>, METH_VARARGS, nullptr}

// Makes this module share another's helpers, whose address that module's helpers_address gave.
inline Size helpers_address() { return reinterpret_cast<uintptr_t>(Helpers::shared()); }
inline void use_helpers(Size address) { Helpers::shared() = reinterpret_cast<Helpers*>(address); }

// For a module's slots. Nothing here relies on the interpreter's lock.
#ifdef Py_GIL_DISABLED
#define FREE_THREADED {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#else
#define FREE_THREADED
#endif
