// The Python face of the CPU driver. setup.py builds it once for each instruction set, as a
// module of its own, so that no code built for one can be shared with another by the linker.
#include "common/binding.h"
#include "cpu/driver.h"
#include "dependences/count.h"
#include "dependences/evaluate.h"
#include "methods/background_walk/summary.h"
#include "methods/curves/cpu_order.h"
#include "methods/tables/count.h"
#include "methods/tables/fill.h"
#include "results/top.h"
#include "results/totals.h"

#if defined(_WIN64) && defined(__x86_64__)
#include <cpuid.h>
#endif

namespace {

Rows parse_rows(const Encoding& encoding, const Matrix& input, bool only_used_features) {
  const Py_buffer& view = input.view;
  for (Word i = 0; i < encoding.n_columns; ++i) {
    const KeyColumn& column = encoding.columns[i];
    require((only_used_features ? column.position : column.feature) < Size(view.shape[1]),
            "the input has too few columns");
  }
  return {static_cast<const char*>(view.buf),
          view.strides[0],
          view.strides[1],
          Size(view.shape[0]),
          input.is_double(),
          only_used_features,
          nullptr,
          nullptr,
          0};
}

// Null if there are none.
const double* weights_of(const Rows& rows, Span<const double> weights) {
  if (weights.data) weights.require_size(rows.count);
  return weights.data;
}

void explain_rows(const Program& program, const Matrix& input, bool only_used_features,
                  const Output& output, Span<const double> weights, int n_threads) {
  const Rows rows = parse_rows(program.encoding, input, only_used_features);
  output.require_shape(rows.count, program.assembly.n_columns);
  const Descent* descent = program.descent;
  require(!descent || Size(descent->first_weight) + descent->n_weights <= Size(input.view.shape[1]),
          "the input has too few columns");
  const auto require_numbers = [&](Word first, Word count) {
    require(!first || (rows.is_double && first + count <= input.view.shape[1]),
            "the input lacks the labels of a loss, or its draws");
  };
  if (const Cubes* cubes = program.cubes) require_numbers(cubes->first_pick, 3);
  if (const Chains* chains = program.chains) {
    require_numbers(chains->first_pick, 3), require_numbers(chains->first_draw, 2);
  }
  const double* by_row = weights_of(rows, weights);
  output.with_numbers([&](auto* numbers) { explain(program, rows, numbers, by_row, n_threads); });
}

void order_rows(const Program& program, const Matrix& input, bool only_used_features,
                Span<Word> order) {
  require(program.curves, "only curves gain from an order");
  const Rows rows = parse_rows(program.encoding, input, only_used_features);
  order_by_turns(*program.curves, program.encoding, rows, order);
}

void encode_background(const Encoding& encoding, const Matrix& background, Span<Word> keys) {
  encode_all(encoding, parse_rows(encoding, background, true), keys);
}

void count_background(const LookupTables& tables, const Encoding& encoding,
                      const Matrix& background, Span<const double> weights, Span<double> counts,
                      int n_threads) {
  const Rows rows = parse_rows(encoding, background, true);
  count_rows(tables, encoding, rows, weights_of(rows, weights), counts, n_threads);
}

// The jobs' arrays are checked by _engines/_reductions.py, which makes them.
void find_top(const TopJob& job, Size begin, Size end) {
  for (Size row = begin; row < std::min(end, job.n_rows); ++row) select_top(job, row);
}

void add_totals(const TotalsJob& job, Size strip) {
  require(strip < job.n_strips, "no such strip");
  if (job.is_double) return add_strip<double>(job, strip);
  add_strip<float>(job, strip);
}

PyObject* py_wide_instruction_sets(PyObject*, PyObject*) {
  bool avx2 = false, avx512 = false;
#if defined(_WIN64) && defined(__x86_64__)
  // __builtin_cpu_supports needs clang's run-time library, which Microsoft's linker is not given.
  const auto has = [](Word bits, Word wanted) { return (bits & wanted) == wanted; };
  Word eax, ebx, ecx, edx;
  const auto ask = [&](Word leaf) { return __get_cpuid_count(leaf, 0, &eax, &ebx, &ecx, &edx); };
  if (ask(1) && has(ecx, bit_OSXSAVE | bit_AVX | bit_FMA) && ask(7)) {
    // The system must also save the wide registers when it switches threads.
    constexpr Word kAvxRegisters = 0x06, kAvx512Registers = 0xe0;
    Word saved;
    asm volatile("xgetbv" : "=a"(saved), "=d"(edx) : "c"(0));
    avx2 = has(saved, kAvxRegisters) && has(ebx, bit_AVX2);
    avx512 =
        avx2 && has(saved, kAvx512Registers) && has(ebx, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW);
  }
#elif defined(__GNUC__) && defined(__x86_64__)
  avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512bw");
#endif
  return Py_BuildValue("{sisi}", "avx2", avx2, "avx512", avx512);
}

PyMethodDef methods[] = {
    BIND(use_helpers),
    BIND(explain_rows),
    BIND(order_rows),
    BIND(encode_background),
    BIND(summarize_chunk),
    BIND(plan_tables),
    BIND(count_background),
    BIND(fill_tables),
    BIND(lay_out_dependences),
    BIND(count_dependences),
    BIND(add_dependences),
    BIND(find_effect_moments),
    BIND(find_top),
    BIND(add_totals),
    {"wide_instruction_sets", py_wide_instruction_sets, METH_NOARGS,
     "Whether this processor has each optional instruction set."},
    {},
};

int add_constants(PyObject* module) {
  if (PyModule_AddIntConstant(module, "FUSES", kFuses) < 0) return -1;
  return PyModule_AddIntConstant(module, "TILE_ROWS", kLanes);
}

PyModuleDef_Slot slots[] = {{Py_mod_exec, reinterpret_cast<void*>(add_constants)}, FREE_THREADED{}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "cpu", nullptr, 0, methods, slots, {}, {}, {}};

}  // namespace

PyMODINIT_FUNC MODULE_INIT() { return PyModuleDef_Init(&definition); }
