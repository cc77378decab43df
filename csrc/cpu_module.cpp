// The Python face of the CPU driver. setup.py builds it once for each instruction set, as a
// module of its own, so that no code built for one can be shared with another by the linker.
#include "binding.h"
#include "cpu_driver.h"
#include "summary.h"

namespace {

Program parse_program(const char* bytes, Py_ssize_t size) {
  if (size != sizeof(Program)) throw std::invalid_argument("the program has the wrong size");
  Program program;
  memcpy(&program, bytes, sizeof program);
  return program;
}

Rows parse_rows(const Program& program, const Matrix& input, bool only_used_features) {
  const Py_buffer& view = input.view;
  for (Word i = 0; i < program.n_key_columns; ++i) {
    const KeyColumn& column = program.key_columns[i];
    if ((only_used_features ? column.position : column.feature) >= Size(view.shape[1])) {
      throw std::invalid_argument("the input has too few columns");
    }
  }
  return {static_cast<const char*>(view.buf), view.strides[0], view.strides[1],
          Size(view.shape[0]), input.is_double(), only_used_features};
}

PyObject* py_explain(PyObject*, PyObject* arguments) {
  const char* bytes;
  Py_ssize_t size;
  PyObject *input_array, *output_array;
  int only_used;
  Matrix input, output;
  if (!PyArg_ParseTuple(arguments, "y#OpO", &bytes, &size, &input_array, &only_used,
                        &output_array) ||
      !input.open(input_array, PyBUF_STRIDES) ||
      !output.open_output(output_array)) {
    return nullptr;
  }
  const bool done = run_unlocked([&] {
    const Program program = parse_program(bytes, size);
    const Rows rows = parse_rows(program, input, only_used);
    if (Size(output.view.shape[0]) != rows.count || output.view.shape[1] != program.n_columns) {
      throw std::invalid_argument("the output has the wrong shape");
    }
    output.with_numbers([&](auto* numbers) { explain(program, rows, numbers); });
  });
  return done ? Py_BuildValue("") : nullptr;
}

PyObject* py_summarize(PyObject*, PyObject* arguments) {
  const char* bytes;
  Py_ssize_t size;
  PyObject* background_array;
  Word chunk;
  int keep_rows_apart;
  Matrix background;
  if (!PyArg_ParseTuple(arguments, "y#OIp", &bytes, &size, &background_array, &chunk,
                        &keep_rows_apart) ||
      !background.open(background_array, PyBUF_STRIDES)) {
    return nullptr;
  }
  std::vector<Word> groups;
  const bool done = run_unlocked([&] {
    const Program program = parse_program(bytes, size);
    if (chunk >= program.n_chunks || program.n_points) throw std::invalid_argument("no such chunk");
    groups = summarize(program, parse_rows(program, background, true), chunk, keep_rows_apart);
  });
  if (!done) return nullptr;
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(groups.data()),
                                   groups.size() * sizeof(Word));
}

PyObject* py_wide_instruction_sets(PyObject*, PyObject*) {
  bool avx2 = false, avx512 = false;
#if defined(__GNUC__) && defined(__x86_64__)
  avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq");
#endif
  return Py_BuildValue("{sisi}", "avx2", avx2, "avx512", avx512);
}

PyMethodDef methods[] = {
    {"explain", py_explain, METH_VARARGS, "explain(program, rows, only_used_features, output)"},
    {"summarize", py_summarize, METH_VARARGS,
     "summarize(program, background, chunk, keep_rows_apart) -> groups"},
    {"wide_instruction_sets", py_wide_instruction_sets, METH_NOARGS,
     "Whether this processor has each optional instruction set."},
    {},
};

int add_constants(PyObject* module) { return PyModule_AddIntConstant(module, "TILE_ROWS", kLanes); }

PyModuleDef_Slot slots[] = {{Py_mod_exec, reinterpret_cast<void*>(add_constants)}, {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "walk", nullptr, 0, methods, slots, {}, {}, {}};

}  // namespace

PyMODINIT_FUNC MODULE_INIT() { return PyModuleDef_Init(&definition); }
