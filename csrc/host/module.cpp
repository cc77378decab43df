// The Python face of what reads tables and prepares models, on any instruction set.
#include "common/binding.h"
#include "forest/join.h"
#include "forest/leaves.h"
#include "host/expand.h"
#include "host/statistics.h"
#include "host/ubjson.h"
#include "layout/splits.h"
#include "methods/background_walk/layout.h"
#include "methods/curves/layout.h"
#include "methods/descent/layout.h"
#include "methods/descent/weights.h"
#include "methods/leaf_walk/layout.h"
#include "methods/path_walk/layout.h"
#include "methods/prediction/layout.h"

namespace {

// Members end in reverse order, so the pool is done with the output before that is let go.
struct OpenPool {
  Matrix output;
  std::unique_ptr<ThreadPool> pool;

  ThreadPool& running() const {
    require(bool(pool), "the pool has stopped");
    return *pool;
  }
};

PyObject* py_start_pool(PyObject*, PyObject* arguments) {
  int n_threads;
  PyObject* output;
  if (!PyArg_ParseTuple(arguments, "iO", &n_threads, &output)) return nullptr;
  std::unique_ptr<OpenPool> open(new (std::nothrow) OpenPool);
  if (!open) return PyErr_NoMemory();
  const Py_buffer& view = open->output.view;
  const auto start = [&] {
    open->pool = std::make_unique<ThreadPool>(n_threads, static_cast<char*>(view.buf), view.len);
  };
  if ((output != Py_None && !open->output.open_output(output, "fdB")) || !run_unlocked(start)) {
    return nullptr;
  }
  return to_capsule(std::move(open));
}

PyObject* py_stop_pool(PyObject*, PyObject* capsule) {
  OpenPool* open;
  if (!parse_capsule<OpenPool>(capsule, &open)) return nullptr;
  return run_unlocked([&] { open->pool.reset(); }) ? Py_BuildValue("") : nullptr;
}

Piece as_piece(const Matrix& matrix) {
  const Py_buffer& view = matrix.view;
  const char* data = static_cast<const char*>(view.buf);
  if (view.strides[0] == view.shape[1] * view.strides[1]) {  // one long row copies faster
    return {data, matrix.format, 1, view.shape[0] * view.shape[1], 0, view.strides[1]};
  }
  return {data, matrix.format, view.shape[0], view.shape[1], view.strides[0], view.strides[1]};
}

// A memo, and whatever keeps its column's cells alive.
struct HeldMemo {
  Matrix cells;
  std::unique_ptr<ColumnMemo> memo;
};

PyObject* py_memo_of_cells(PyObject*, PyObject* array) {
  std::unique_ptr<HeldMemo> held;
  const bool done = run([&] {
    held = std::make_unique<HeldMemo>();
    if (!held->cells.open(array, PyBUF_STRIDES, "bhilqO")) throw PythonError();
    const Py_buffer& view = held->cells.view;
    held->cells.require_shape(view.shape[0], 1);
    held->memo = std::make_unique<ColumnMemo>(FixedCells{
        static_cast<const char*>(view.buf), view.shape[0], view.strides[0], view.itemsize});
  });
  return done ? to_capsule(std::move(held)) : nullptr;
}

PyObject* py_memo_of_text(PyObject*, PyObject* capsule) {
  auto* stream =
      static_cast<ArrowArrayStream*>(PyCapsule_GetPointer(capsule, "arrow_array_stream"));
  std::unique_ptr<HeldMemo> held;
  const auto import = [&] {
    if (auto text = std::make_unique<ArrowText>(*stream); text->is_text()) {
      held = std::make_unique<HeldMemo>();
      held->memo = std::make_unique<ColumnMemo>(std::move(text));
    }
  };
  if (!stream || !run(import)) return nullptr;
  return held ? to_capsule(std::move(held)) : Py_BuildValue("");
}

PyObject* py_learn(PyObject*, PyObject* arguments) {
  HeldMemo* held;
  PyObject *rows_array, *numbers_array;
  Matrix rows, numbers;
  const auto learn = [&] {
    numbers.require_shape(rows.view.len / sizeof(int64_t), 1);
    held->memo->learn(static_cast<const int64_t*>(rows.view.buf),
                      static_cast<const double*>(numbers.view.buf), numbers.view.shape[0]);
  };
  if (!PyArg_ParseTuple(arguments, "O&OO", parse_capsule<HeldMemo>, &held, &rows_array,
                        &numbers_array) ||
      !rows.open(rows_array, PyBUF_C_CONTIGUOUS, "lq") ||
      !numbers.open(numbers_array, PyBUF_C_CONTIGUOUS, "d") || !run_unlocked(learn)) {
    return nullptr;
  }
  return Py_BuildValue("");
}

// From an array, which `matrix` then holds, or from (memo, first row, end row).
Piece parse_piece(PyObject* item, Matrix& matrix) {
  if (!PyTuple_Check(item)) {
    if (!matrix.open(item, PyBUF_STRIDES, kPieceFormats)) throw PythonError();
    return as_piece(matrix);
  }
  HeldMemo* held;
  long long begin, end;
  if (!PyArg_ParseTuple(item, "O&LL", parse_capsule<HeldMemo>, &held, &begin, &end)) {
    throw PythonError();
  }
  require(0 <= begin && begin <= end && end <= held->memo->n_rows(), "no such rows");
  return {nullptr, 0, 1, end - begin, 0, 0, held->memo.get(), begin};
}

PyObject* py_concatenate(PyObject*, PyObject* arguments) {
  OpenPool* open;
  PyObject *items, *target_array;
  Matrix target;
  if (!PyArg_ParseTuple(arguments, "O&O!O", parse_capsule<OpenPool>, &open, &PyTuple_Type, &items,
                        &target_array) ||
      !target.open_output(target_array, "fdB")) {
    return nullptr;
  }
  Owned found;
  run([&] {
    std::vector<Matrix> sources(PyTuple_Size(items));
    std::vector<Piece> pieces;
    int64_t room = target.view.len / target.view.itemsize;
    for (size_t i = 0; i < sources.size(); ++i) {
      pieces.push_back(parse_piece(PyTuple_GetItem(items, i), sources[i]));
      room -= pieces.back().n_rows * pieces.back().n_columns;
      require(target.format != 'B' || pieces.back().format == 'B',
              "only bytes can be copied to bytes");
    }
    require(!room, "the pieces do not add up to the target");
    ThreadPool& pool = open->running();
    std::vector<std::vector<int64_t>> unknown_rows;
    const auto copy = [&](auto* to) { unknown_rows = concatenate(pool, pieces, to); };
    const bool done = run_unlocked([&] {
      target.format == 'B' ? copy(static_cast<unsigned char*>(target.view.buf))
                           : target.with_numbers(copy);
    });
    if (!done) throw PythonError();
    Owned by_piece = own(PyDict_New());
    for (size_t i = 0; i < pieces.size(); ++i) {
      if (unknown_rows[i].empty()) continue;
      const Owned piece = own(PyLong_FromSize_t(i)), rows = own(as_bytes(unknown_rows[i]));
      if (PyDict_SetItem(by_piece.get(), piece.get(), rows.get()) < 0) throw PythonError();
    }
    found = std::move(by_piece);
  });
  return found.release();
}

// Calls move(wide cell, narrow cell) for each cell of `narrow`, whose columns are at `places` in
// `wide`. A task takes the rows in about `task_bytes` of that.
template <class Move>
void pair_columns(OpenPool& open, const Matrix& wide, Span<const Size> places, const Matrix& narrow,
                  int64_t task_bytes, Move move) {
  const Py_buffer& view = wide.view;
  narrow.require_shape(view.shape[0], places.size);
  require(wide.format == narrow.format, "the arrays' types differ");
  require(PyBuffer_IsContiguous(&narrow.view, 'C'), "an array is not contiguous");
  for (const Size place : places) require(place < Size(view.shape[1]), "no such column");
  const int64_t n_rows = view.shape[0], step = 1 + task_bytes / (1 + view.shape[1] * view.itemsize);
  narrow.with_numbers([&](auto* cells) {
    open.running().share((n_rows + step - 1) / step, [&](int64_t task) {
      for (int64_t row = task * step; row < std::min(n_rows, (task + 1) * step); ++row) {
        char* const first = static_cast<char*>(view.buf) + row * view.strides[0];
        for (Size i = 0; i < places.size; ++i) {
          char* const cell = first + int64_t(places[i]) * view.strides[1];
          move(*reinterpret_cast<decltype(cells)>(cell), cells[row * places.size + i]);
        }
      }
    });
  });
}

void pick_columns(OpenPool& open, const Matrix& wide, Span<const Size> places,
                  const Output& narrow) {
  pair_columns(open, wide, places, narrow, 512 << 10, [](auto& from, auto& to) { to = from; });
}

// `wide` is new memory. Threads that meet on one of its huge pages would each clear the whole page.
void spread_columns(OpenPool& open, const Matrix& narrow, Span<const Size> places,
                    const Output& wide) {
  pair_columns(open, wide, places, narrow, ThreadPool::kPage,
               [](auto& to, auto& from) { to = from; });
}

void expand_columns(OpenPool& open, const Matrix& narrow, Span<const ExpandedCell> cells,
                    const Output& wide) {
  const Size n_rows = wide.view.shape[0], width = wide.view.shape[1];
  const Size n_distinct = narrow.view.shape[1];
  narrow.require_shape(n_rows, n_distinct);
  require(wide.format == narrow.format, "the arrays' types differ");
  require(PyBuffer_IsContiguous(&narrow.view, 'C'), "an array is not contiguous");
  Size least = 0;
  for (const auto [place, source] : cells) {
    require(least <= place && place < width && source < n_distinct, "no such column");
    least = place + Size(1);
  }
  wide.with_numbers([&](auto* to) {
    expand(open.running(), decltype(to)(narrow.view.buf), n_distinct, cells, to, n_rows, width);
  });
}

// The index is checked by _inputs/_statistics.py, which makes it.
PyObject* py_find_ranks(PyObject*, PyObject* arguments) {
  OpenPool* open;
  StatisticsIndex index;
  PyObject *inputs_array, *ranks_array;
  Matrix inputs, ranks;
  const auto find = [&] {
    const int64_t n_rows = ranks.view.shape[1];
    inputs.require_shape(index.n_inputs, n_rows), ranks.require_shape(index.n_statistics, n_rows);
    open->running().share((n_rows + kStatisticsRows - 1) / kStatisticsRows, [&](int64_t task) {
      const int64_t first = task * kStatisticsRows;
      find_ranks(index, static_cast<const double*>(inputs.view.buf) + first, n_rows,
                 int(std::min<int64_t>(kStatisticsRows, n_rows - first)),
                 static_cast<float*>(ranks.view.buf) + first);
    });
  };
  if (!PyArg_ParseTuple(arguments, "O&O&OO", parse_capsule<OpenPool>, &open,
                        parse_record<StatisticsIndex>, &index, &inputs_array, &ranks_array) ||
      !inputs.open(inputs_array, PyBUF_C_CONTIGUOUS, "d") || !ranks.open_output(ranks_array, "f") ||
      !run_unlocked(find)) {
    return nullptr;
  }
  return Py_BuildValue("");
}

PyObject* py_read_ubjson(PyObject*, PyObject* arguments) {
  Py_buffer data;
  PyObject* make_array;
  const char* table_key;
  if (!PyArg_ParseTuple(arguments, "y*Oz", &data, &make_array, &table_key)) return nullptr;
  const char* const start = static_cast<const char*>(data.buf);
  Owned document;
  run([&] { document = UbjsonReader(start, data.len, make_array, table_key).document(); });
  PyBuffer_Release(&data);
  return document.release();
}

// Calls work(i) for each i below `count`. An error or Ctrl-C drops the remaining calls, and is
// raised once every thread has stopped.
PyObject* py_share_out(PyObject*, PyObject* arguments) {
  long long count;
  int n_threads;
  PyObject *work, *error[3] = {};
  if (!PyArg_ParseTuple(arguments, "LiO", &count, &n_threads, &work)) return nullptr;
  std::atomic<long long> next{0};
  std::atomic<bool> has_failed{false};
  const auto serve = [&](int64_t) {
    if (has_failed || next >= count) return;
    const PyGILState_STATE state = PyGILState_Ensure();
    for (long long task; !has_failed && (task = next++) < count;) {
      if (Owned(PyObject_CallFunction(work, "L", task))) continue;
      has_failed.exchange(true) ? PyErr_Clear() : PyErr_Fetch(error, error + 1, error + 2);
    }
    PyGILState_Release(state);
  };
  if (!run_unlocked([&] { ThreadPool(n_threads, nullptr, 0).share(n_threads, serve); })) {
    return nullptr;
  }
  if (has_failed) PyErr_Restore(error[0], error[1], error[2]);
  return has_failed ? nullptr : Py_BuildValue("");
}

PyObject* py_address_of(PyObject*, PyObject* array) {
  Py_buffer view;
  if (PyObject_GetBuffer(array, &view, PyBUF_STRIDES) < 0) return nullptr;
  PyBuffer_Release(&view);
  return PyLong_FromVoidPtr(view.buf);
}

PyMethodDef methods[] = {
    {"address_of", py_address_of, METH_O, "address_of(array) -> the address of its first cell"},
    {"share_out", py_share_out, METH_VARARGS, "share_out(count, n_threads, work)"},
    {"start_pool", py_start_pool, METH_VARARGS, "start_pool(n_threads, output or None) -> pool"},
    {"concatenate", py_concatenate, METH_VARARGS,
     "concatenate(pool, pieces, target) -> {piece: the rows that its memo could not read}"},
    {"stop_pool", py_stop_pool, METH_O, "stop_pool(pool)"},
    {"memo_of_cells", py_memo_of_cells, METH_O, "memo_of_cells(column) -> memo"},
    {"memo_of_text", py_memo_of_text, METH_O, "memo_of_text(Arrow stream) -> memo, if it is text"},
    {"learn", py_learn, METH_VARARGS, "learn(memo, rows, numbers)"},
    {"find_ranks", py_find_ranks, METH_VARARGS, "find_ranks(pool, index, inputs, ranks)"},
    {"read_ubjson", py_read_ubjson, METH_VARARGS,
     "read_ubjson(data, make_array, table_key) -> document"},
    BIND(helpers_address),
    BIND(pick_columns),
    BIND(spread_columns),
    BIND(expand_columns),
    BIND(join_numbers),
    BIND(join_trees),
    BIND(survey_forest),
    BIND(sort_splits_by_feature),
    BIND(find_leaves),
    BIND(rank_thresholds),
    BIND(order_splits),
    BIND(clear_leaves),
    BIND(find_pairs),
    BIND(write_narrow_splits),
    BIND(write_wide_splits),
    BIND(write_partners),
    BIND(weigh_leaves),
    BIND(write_nodes),
    BIND(count_leaves),
    BIND(count_pair_terms),
    BIND(write_leaves),
    BIND(weigh_pairs),
    BIND(send_points),
    BIND(link_splits),
    BIND(write_partners_above),
    {},
};
PyModuleDef_Slot slots[] = {FREE_THREADED{}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "host", nullptr, 0, methods, slots, {}, {}, {}};

}  // namespace

PyMODINIT_FUNC MODULE_INIT() { return PyModuleDef_Init(&definition); }
