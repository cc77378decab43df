// Remembers the number that each distinct cell of a column stands for.
//
// Python works that out by the model's rules, for one row that holds the cell. Every other row then
// takes a hash lookup, on any thread. Cells are told apart by their bytes: the text itself, a
// category's code, or an object's address.
#pragma once

#include <memory>
#include <mutex>
#include <shared_mutex>

#include "host/arrow.h"

// Keys point into the column, which outlives the map.
class CellMap {
 public:
  struct Key {
    explicit Key(std::string_view cell) : cell(cell) {
      const size_t size = cell.size();
      // Two reads from the ends, which may overlap, cover up to 16 bytes.
      if (size >= 8) {
        head = read<uint64_t>(0), tail = read<uint64_t>(size - 8);
      } else if (size >= 4) {
        head = read<uint32_t>(0), tail = read<uint32_t>(size - 4);
      } else if (size) {
        head = read<uint8_t>(0) | read<uint8_t>(size / 2) << 8, tail = read<uint8_t>(size - 1);
      } else {
        head = !cell.data();
      }
    }

    uint64_t hash() const {
      uint64_t hash = mix(mix(head + cell.size()) ^ tail);
      for (size_t at = 8; at + 8 < cell.size(); at += 8) hash = mix(hash ^ read<uint64_t>(at));
      return hash;
    }

    bool operator==(const Key& other) const {
      return head == other.head && tail == other.tail && cell.size() == other.cell.size() &&
             (cell.size() <= 16 || cell == other.cell);
    }

    template <class Word>
    Word read(size_t at) const {
      Word word;
      memcpy(&word, cell.data() + at, sizeof word);
      return word;
    }

    static uint64_t mix(uint64_t bits) {
      bits *= 0x9e3779b97f4a7c15;
      return bits ^ bits >> 32;
    }

    std::string_view cell;
    uint64_t head = 0, tail = 0;
  };

  const double* find(const Key& key) const {
    const Slot& slot = slots[place_of(key)];
    return slot.is_used ? &slot.number : nullptr;
  }

  // Returns whether the key is new.
  bool add(const Key& key, double number) {
    Slot& slot = slots[place_of(key)];
    if (slot.is_used) return false;
    slot = {key, number, true};
    if (4 * ++n_used > slots.size()) {
      std::vector<Slot> old(4 * slots.size());
      old.swap(slots);
      for (const Slot& moved : old) {
        if (moved.is_used) slots[place_of(moved.key)] = moved;
      }
    }
    return true;
  }

 private:
  struct Slot {
    Key key{{}};
    double number = 0;
    bool is_used = false;
  };

  size_t place_of(const Key& key) const {
    size_t place = key.hash() & (slots.size() - 1);
    while (slots[place].is_used && !(slots[place].key == key)) {
      place = (place + 1) & (slots.size() - 1);
    }
    return place;
  }

  std::vector<Slot> slots{64};
  size_t n_used = 0;
};

// Cells of one size, such as codes or addresses.
struct FixedCells {
  const char* data;
  int64_t n_rows, stride, width;
};

class ColumnMemo {
 public:
  explicit ColumnMemo(const FixedCells& cells) : fixed(cells) {}
  explicit ColumnMemo(std::unique_ptr<ArrowText> text) : text(std::move(text)) {}

  int64_t n_rows() const { return text ? text->n_rows() : fixed.n_rows; }

  // Writes the numbers of these rows, and lists a row for each distinct cell that has none yet.
  template <class To>
  void read(int64_t begin, int64_t end, To* to, std::vector<int64_t>& unknown_rows) const {
    const std::shared_lock lock(mutex);
    if (!text && fixed.width == 1 && read_bytes(begin, end, to)) return;
    CellMap unknown;
    for_each(begin, end, [&](int64_t row, std::string_view cell) {
      const CellMap::Key key(cell);
      if (const double* number = known.find(key)) {
        to[row - begin] = To(*number);
      } else if (unknown.add(key, 0)) {
        unknown_rows.push_back(row);
      }
    });
  }

  void learn(const int64_t* rows, const double* numbers, int64_t count) {
    const std::unique_lock lock(mutex);
    for (int64_t i = 0; i < count; ++i) {
      require(0 <= rows[i] && rows[i] < n_rows(), "no such row");
      for_each(rows[i], rows[i] + 1,
               [&](int64_t, std::string_view cell) { known.add(CellMap::Key(cell), numbers[i]); });
    }
  }

 private:
  // Most categories have codes of one byte, which need no hashing. False if one is not known.
  template <class To>
  bool read_bytes(int64_t begin, int64_t end, To* to) const {
    To numbers[256];
    bool is_known[256], all_known = true;
    for (int code = 0; code < 256; ++code) {
      const char byte = char(code);
      const double* number = known.find(CellMap::Key({&byte, 1}));
      is_known[code] = number, numbers[code] = number ? To(*number) : 0;
    }
    for (int64_t row = begin; row < end; ++row) {
      const uint8_t code = fixed.data[row * fixed.stride];
      to[row - begin] = numbers[code], all_known &= is_known[code];
    }
    return all_known;
  }

  template <class Visitor>
  void for_each(int64_t begin, int64_t end, Visitor&& visit) const {
    if (text) return text->for_each(begin, end, visit);
    for (int64_t row = begin; row < end; ++row) {
      visit(row, {fixed.data + row * fixed.stride, size_t(fixed.width)});
    }
  }

  const FixedCells fixed{};
  const std::unique_ptr<ArrowText> text;
  CellMap known;
  mutable std::shared_mutex mutex;
};
