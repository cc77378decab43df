// The Python face of the CPU driver. setup.py builds it once for each instruction set, as a
// module of its own, so that no code built for one can be shared with another by the linker.
#include "common/binding.h"
#include "cpu/driver.h"
#include "cpu/rows_binding.h"
#include "cpu/tables_binding.h"
#include "methods/background_walk/summary.h"
#include "results/top.h"
#include "results/totals.h"

namespace {

PyObject* py_explain(PyObject*, PyObject* arguments) {
  Program program;
  PyObject *input_array, *output_array, *weights_array;
  int only_used;
  Matrix input, output, weights;
  if (!PyArg_ParseTuple(arguments, "O&OpOO", parse_record<Program>, &program, &input_array,
                        &only_used, &output_array, &weights_array) ||
      !input.open(input_array, PyBUF_STRIDES) ||
      !output.open_output(output_array) || !weights.open_weights(weights_array)) {
    return nullptr;
  }
  const bool done = run_unlocked([&] {
    const Rows rows = parse_rows(program.encoding, input, only_used);
    output.require_shape(rows.count, program.assembly.n_columns);
    const BackgroundWalk* walk = program.background_walk;
    if (walk && walk->n_rows_apart &&
        walk->first_weight + walk->n_rows_apart > input.view.shape[1]) {
      throw std::invalid_argument("the input has too few columns");
    }
    const double* by_row = weights.weights_for(rows.count);
    output.with_numbers([&](auto* numbers) { explain(program, rows, numbers, by_row); });
  });
  return done ? Py_BuildValue("") : nullptr;
}

PyObject* py_summarize(PyObject*, PyObject* arguments) {
  Encoding encoding;
  BackgroundWalk method;
  PyObject *background_array, *weights_array;
  Word chunk;
  Matrix background, weights;
  if (!PyArg_ParseTuple(arguments, "O&O&OOI", parse_record<Encoding>, &encoding,
                        parse_record<BackgroundWalk>, &method, &background_array, &weights_array,
                        &chunk) ||
      !weights.open_weights(weights_array) ||
      !background.open(background_array, PyBUF_STRIDES)) {
    return nullptr;
  }
  std::vector<Word> groups;
  const bool done = run_unlocked([&] {
    if (chunk >= method.walk.n_chunks) throw std::invalid_argument("no such chunk");
    const Rows rows = parse_rows(encoding, background, true);
    groups = summarize(encoding, method, rows, weights.weights_for(rows.count), chunk);
  });
  return done ? as_bytes(groups) : nullptr;
}

// The jobs' arrays are checked by _engines/_reductions.py, which makes them.
PyObject* py_find_top(PyObject*, PyObject* arguments) {
  TopJob job;
  Size begin, end;
  const auto find = [&] {
    for (Size row = begin; row < std::min(end, job.n_rows); ++row) select_top(job, row);
  };
  if (!PyArg_ParseTuple(arguments, "O&KK", parse_record<TopJob>, &job, &begin, &end)) {
    return nullptr;
  }
  return run_unlocked(find) ? Py_BuildValue("") : nullptr;
}

PyObject* py_add_strip(PyObject*, PyObject* arguments) {
  TotalsJob job;
  Size strip;
  const auto add = [&] {
    if (strip >= job.n_strips) throw std::invalid_argument("no such strip");
    job.is_double ? add_strip<double>(job, strip) : add_strip<float>(job, strip);
  };
  if (!PyArg_ParseTuple(arguments, "O&K", parse_record<TotalsJob>, &job, &strip)) return nullptr;
  return run_unlocked(add) ? Py_BuildValue("") : nullptr;
}

PyObject* py_wide_instruction_sets(PyObject*, PyObject*) {
  bool avx2 = false, avx512 = false;
#if defined(__GNUC__) && defined(__x86_64__)
  avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512bw");
#endif
  return Py_BuildValue("{sisi}", "avx2", avx2, "avx512", avx512);
}

PyMethodDef methods[] = {
    {"explain", py_explain, METH_VARARGS,
     "explain(program, rows, only_used_features, output, weights or None)"},
    {"summarize", py_summarize, METH_VARARGS,
     "summarize(encoding, method, background, weights or None, chunk) -> groups"},
    {"plan_tables", py_plan_tables, METH_VARARGS,
     "plan_tables(source, first_split, end_split, budget, least_chunks)"
     " -> plan, patches, maps, chunks, slot_terms, n_entries"},
    {"fill_tables", py_fill_tables, METH_VARARGS,
     "fill_tables(plan, begin, end, entries, counts or None) -> total of the leaves reached"},
    {"table_keys", py_table_keys, METH_VARARGS, "table_keys(encoding, rows) -> keys"},
    {"count_rows", py_count_rows, METH_VARARGS,
     "count_rows(tables, begin, end, keys, weights or None, counts)"},
    {"find_top", py_find_top, METH_VARARGS, "find_top(job, begin, end)"},
    {"add_strip", py_add_strip, METH_VARARGS, "add_strip(job, strip)"},
    {"wide_instruction_sets", py_wide_instruction_sets, METH_NOARGS,
     "Whether this processor has each optional instruction set."},
    {},
};

int add_constants(PyObject* module) { return PyModule_AddIntConstant(module, "TILE_ROWS", kLanes); }

PyModuleDef_Slot slots[] = {{Py_mod_exec, reinterpret_cast<void*>(add_constants)}, FREE_THREADED{}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "cpu", nullptr, 0, methods, slots, {}, {}, {}};

}  // namespace

PyMODINIT_FUNC MODULE_INIT() { return PyModuleDef_Init(&definition); }
