// The part of Universal Binary JSON that XGBoost writes, as Python objects.
//
// Every count is checked against the bytes that remain, so time and memory are bounded by the
// input's length.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string_view>

#include "common/binding.h"
#include "common/parallel.h"

class UbjsonReader {
 public:
  // make_array(marker, numbers) makes an array from the bytes of its numbers.
  //
  // A list of objects under `table_key`, if that is not null, is read by column, so that its length
  // costs no Python objects. It becomes one object. There, typed arrays are left in the data, as
  // make_array(marker, places, lengths), objects are again read by column, and the rest is listed.
  UbjsonReader(const char* data, Py_ssize_t size, PyObject* make_array, const char* table_key)
      : data(data), size(size), make_array(make_array), table_key(table_key) {}

  Owned document() {
    Owned document = value(0);
    require(at == size, "bytes follow the UBJSON document");
    return document;
  }

 private:
  static constexpr int kMostDepth = 32;

  struct Numbers {
    char marker;
    Py_ssize_t length;
    std::string_view bytes;
  };

  // What a table's objects have under one key.
  struct Column {
    char marker = 0;
    std::vector<int64_t> places, lengths;  // of each object's numbers in the data
    std::map<std::string_view, std::unique_ptr<Column>> members;
    Owned others;
  };

  static void check_depth(int depth) {
    require(depth <= kMostDepth, "the UBJSON document is nested too deeply");
  }

  Owned value(int depth) {
    check_depth(depth);
    switch (const char marker = *take(1)) {
      case '{': return object(depth + 1);
      case '[': return array(depth + 1);
      case 'S': return as_text(text());
      case 'Z': return own(Py_BuildValue(""));
      case 'T':
      case 'F': return own(PyBool_FromLong(marker == 'T'));
      case 'd': return own(PyFloat_FromDouble(real<float, uint32_t>()));
      case 'D': return own(PyFloat_FromDouble(real<double, uint64_t>()));
      default: return own(PyLong_FromLongLong(integer(marker)));
    }
  }

  Owned object(int depth) {
    Owned members = own(PyDict_New());
    while (!skip("}")) {
      const std::string_view key = text();
      const bool is_table = table_key && key == table_key && skip("[");
      set(members, key, is_table ? table(depth) : value(depth));
    }
    return members;
  }

  Owned array(int depth) {
    if (skip("$")) {
      const auto [marker, length, bytes] = numbers();
      return own(PyObject_CallFunction(make_array, "iN", marker, as_bytes(bytes).release()));
    }
    Owned items = own(PyList_New(0));
    for_each_item([&] { append(items, value(depth)); });
    return items;
  }

  template <class Read>
  void for_each_item(Read&& read) {
    if (skip("#")) {
      for (Py_ssize_t left = count(); left; --left) read();
    } else {
      while (!skip("]")) read();
    }
  }

  Owned table(int depth) {
    Column whole;
    for_each_item([&] { add_to(whole, depth); });
    return finish(whole);
  }

  void add_to(Column& column, int depth) {
    check_depth(depth);
    if (skip("{")) {
      while (!skip("}")) {
        std::unique_ptr<Column>& member = column.members[text()];
        if (!member) member = std::make_unique<Column>();
        add_to(*member, depth + 1);
      }
    } else if (skip("[$")) {
      const auto [marker, length, bytes] = numbers();
      require(!column.marker || column.marker == marker,
              "a column of the UBJSON document changes its type");
      column.marker = marker;
      column.places.push_back(bytes.data() - data);
      column.lengths.push_back(length);
    } else {
      if (!column.others) column.others = own(PyList_New(0));
      append(column.others, value(depth));
    }
  }

  Owned finish(Column& column) {
    if (column.others) return std::move(column.others);
    if (column.marker) {
      const Owned places = to_python(column.places), lengths = to_python(column.lengths);
      return own(
          PyObject_CallFunction(make_array, "iOO", column.marker, places.get(), lengths.get()));
    }
    Owned members = own(PyDict_New());
    for (auto& [key, member] : column.members) set(members, key, finish(*member));
    return members;
  }

  Numbers numbers() {
    const char marker = *take(1);
    require(skip("#"), "a typed UBJSON array has no count");
    const Py_ssize_t length = count(), n_bytes = length * width_of(marker);
    return {marker, length, {take(n_bytes), size_t(n_bytes)}};
  }

  std::string_view text() {
    const Py_ssize_t length = count();
    return {take(length), size_t(length)};
  }

  static Owned as_text(std::string_view text) {
    return own(PyUnicode_FromStringAndSize(text.data(), text.size()));
  }

  static Owned as_bytes(std::string_view bytes) {
    return own(PyBytes_FromStringAndSize(bytes.data(), bytes.size()));
  }

  static void set(const Owned& members, std::string_view key, const Owned& member) {
    if (PyDict_SetItem(members.get(), as_text(key).get(), member.get()) < 0) throw PythonError();
  }

  static void append(const Owned& items, const Owned& item) {
    if (PyList_Append(items.get(), item.get()) < 0) throw PythonError();
  }

  Py_ssize_t count() {
    const int64_t number = integer(*take(1));
    require(0 <= number && number <= size - at, "a UBJSON count exceeds the document");
    return Py_ssize_t(number);
  }

  int64_t integer(char marker) {
    switch (marker) {
      case 'U': return int64_t(big_endian(1));
      case 'i': return int8_t(big_endian(1));
      case 'I': return int16_t(big_endian(2));
      case 'l': return int32_t(big_endian(4));
      case 'L': return int64_t(big_endian(8));
    }
    throw std::invalid_argument("the UBJSON document has an unknown marker");
  }

  template <class Real, class Bits>
  Real real() {
    const Bits bits = Bits(big_endian(sizeof(Real)));
    Real number;
    memcpy(&number, &bits, sizeof number);
    return number;
  }

  uint64_t big_endian(int width) {
    uint64_t bits = 0;
    for (const char* byte = take(width); width--; ++byte) bits = bits << 8 | uint8_t(*byte);
    return bits;
  }

  static int width_of(char marker) {
    constexpr char kMarkers[] = "iUIldLD", kWidths[] = {1, 1, 2, 4, 4, 8, 8};
    if (const char* found = marker ? strchr(kMarkers, marker) : nullptr) {
      return kWidths[found - kMarkers];
    }
    throw std::invalid_argument("the UBJSON document has an unknown marker");
  }

  // Passes these markers if they come next.
  bool skip(std::string_view markers) {
    if (std::string_view(data + at, size - at).substr(0, markers.size()) != markers) return false;
    at += markers.size();
    return true;
  }

  const char* take(Py_ssize_t length) {
    require(length <= size - at, "the UBJSON document is cut short");
    at += length;
    return data + at - length;
  }

  const char* const data;
  const Py_ssize_t size;
  PyObject* const make_array;
  const char* const table_key;
  Py_ssize_t at = 0;
};

template <class Bits>
void read_big_endian(const Byte* from, Size count, Byte* to) {
  for (Size i = 0; i < count; ++i) {
    Bits bits = 0;
    EACH(byte, int(sizeof bits)) bits = Bits(bits << 8 | from[i * sizeof bits + byte]);
    memcpy(to + i * sizeof bits, &bits, sizeof bits);
  }
}

// Lays typed arrays end to end, in the machine's byte order. Array i lies in the data from
// places[i] on, and becomes the numbers from starts[i] up to the next array's.
inline void join_numbers(Span<const Byte> data, Span<const long long> places,
                         Span<const long long> starts, Size width, Span<Byte> numbers,
                         int n_threads) {
  starts.require_size(places.size + 1);
  require(width == 1 || width == 2 || width == 4 || width == 8, "no number has this width");
  const auto read = width == 1   ? read_big_endian<uint8_t>
                    : width == 2 ? read_big_endian<uint16_t>
                    : width == 4 ? read_big_endian<uint32_t>
                                 : read_big_endian<uint64_t>;
  constexpr Size kNumbersPerNode = 8;  // which take as long to copy as a node takes to visit
  const auto join = [&](Size begin, Size end) {
    for (Size i = begin; i < end; ++i) {
      const Span<Byte> to = numbers.slice(starts[i] * width, starts[i + 1] * width);
      read(data.slice(places[i], places[i] + to.size).data, to.size / width, to.data);
    }
  };
  in_parallel_runs(
      places.size, n_threads, [&](Size i) { return (starts[i + 1] - starts[i]) / kNumbersPerNode; },
      join);
}
