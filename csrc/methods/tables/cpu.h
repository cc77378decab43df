// Table lookups on a CPU. SIMD lanes are rows while finding entries, and terms while adding them.
#pragma once

#include <array>
#include <limits>
#include <memory>
#include <utility>
#include <vector>

#include "common/encode.h"
#include "cpu/flush_to_zero.h"
#include "methods/tables/eight.h"

// Count numbers, as a vector if the engine has vectors.
template <class Number, int Count>
struct Several {
#if VECTOR_BYTES
  typedef Number Type __attribute__((vector_size(Count * sizeof(Number))));
#else
  using Type = Number;
#endif
};

// A key is a short, or a byte if all of a model's keys fit one. A register then holds twice as
// many.
template <class Key>
constexpr int kPartKeys = VECTOR_BYTES ? VECTOR_BYTES / sizeof(Key) : 1;

// Only signed numbers are quick to compare, so keys count from their type's lowest.
template <class Key>
constexpr int kFirstKey = std::numeric_limits<Key>::min();

// A block's rows go through each patch together, so that its table is fetched once for them all.
constexpr int kMostBlockRows = 2048;
constexpr int kRowMultiple = std::max(kLanes, kEntryLanes);
inline int padded(int n_rows) { return (n_rows + kRowMultiple - 1) / kRowMultiple * kRowMultiple; }

// Where each row's entry is in a patch. In eights of bytes, the most that an address can scale by.
struct alignas(64) Offsets {
  static constexpr int kPerEntry = sizeof(Entry) / 8;
  Short of_row[kMostBlockRows + 32];
};

// The keys of a block of rows, column after column.
class KeyBlock {
 public:
  KeyBlock(const Encoding& encoding, Size capacity)
      : encoding(encoding),
        is_narrow(encoding.key_shift == 24),
        // The odd part keeps the columns out of each other's way in the cache.
        stride((capacity * (is_narrow ? 1 : 2) + sizeof(Line) - 1) / sizeof(Line) | 1),
        lines(new Line[stride * encoding.n_columns]()) {}

  void load(const Rows& rows, Size first_row, int count) {
    n_rows = count;
    is_narrow ? load_as<signed char>(rows, first_row) : load_as<short>(rows, first_row);
  }

  INLINE void find_entries(const LookupTables& tables, const Patch& patch, Offsets& offsets) const {
    is_narrow ? find_as<signed char>(tables, patch, offsets)
              : find_as<short>(tables, patch, offsets);
  }

  int n_rows = 0;

 private:
  static constexpr int kRowsPerFetchedEntry = 4;

  struct alignas(64) Line {
    Byte bytes[64];
  };

  template <class Key>
  INLINE Key* column(Word index) const {
    return reinterpret_cast<Key*>(&lines[index * stride]);
  }

  template <class Key>
  void load_as(const Rows& rows, Size first_row) {
    constexpr int kStep = 8;     // as many searches as there are registers for
    constexpr int kStrip = 128;  // rows that stay in the cache while each column is read
    for (int strip = 0; strip < n_rows; strip += kStrip) {
      for (Word index = 0; index < encoding.n_columns; ++index) {
        for (int row = strip; row < std::min(strip + kStrip, n_rows); row += kStep) {
          Word ranks[kStep];
          encode<kStep>(encoding, rows, first_row + row, index, ranks);
          Key keys[kStep];
          EACH(i, kStep) keys[i] = Key(ranks[i] + kFirstKey<Key>);
          memcpy(column<Key>(index) + row, keys, sizeof keys);
        }
      }
    }
  }

  template <class Key, int Parts>
  INLINE void climb_steps(const Patch& patch, int first_row, Offsets& offsets) const {
    constexpr int kCount = kPartKeys<Key>;
    using Keys = typename Several<Key, kCount>::Type;
    using Rise = std::make_unsigned_t<Key>;  // whose sums wrap around, and end below kMostEntries
    using Rises = typename Several<Rise, kCount>::Type;
    Rises sums[Parts] = {};
    for (Word i = 0; i < patch.n_steps; ++i) {
      const Step step = patch.steps[i];
      const Rises rise = Rises{} + Rise(step.signed_rise());
      const Keys last_below = Keys{} + Key(step.key() - 1 + kFirstKey<Key>);
      const Key* const keys = column<Key>(patch.columns[patch.step_axes[i]]) + first_row;
      EACH(j, Parts) {
        Keys part;
        memcpy(&part, keys + j * kCount, sizeof part);
#if VECTOR_BYTES == 64  // which has additions under a mask
        sums[j] = part > last_below ? sums[j] + rise : sums[j];
#else
        sums[j] += part > last_below ? rise : Rises{};
#endif
      }
    }
    EACH(j, Parts) {
#if VECTOR_BYTES
      const auto entries = __builtin_convertvector(sums[j], typename Several<Short, kCount>::Type);
#else
      const Short entries = sums[j];
#endif
      const decltype(entries) scaled = entries * Offsets::kPerEntry;
      memcpy(offsets.of_row + first_row + j * kCount, &scaled, sizeof scaled);
    }
  }

  template <class Key>
  INLINE void find_as(const LookupTables& tables, const Patch& patch, Offsets& offsets) const {
    constexpr int kCount = kPartKeys<Key>;
    int row = 0;
    // Many rows will want most of the table, so it is fetched bit by bit in the meantime.
    Word wanted = patch.first_entry;
    const auto fetch_for_rows = [&](int count) {
      const Word end = std::min(wanted + count / kRowsPerFetchedEntry, (&patch)[1].first_entry);
      for (; wanted < end; wanted += 2) PREFETCH(tables.entries + wanted);
    };
    for (; row + 8 * kCount <= n_rows; row += 8 * kCount) {
      climb_steps<Key, 8>(patch, row, offsets);
      fetch_for_rows(8 * kCount);
    }
    for (; row < n_rows; row += kCount) {
      climb_steps<Key, 1>(patch, row, offsets);
      fetch_for_rows(kCount);
    }
    for (int axis = 0; patch.mapped_axes >> axis; ++axis) {
      if (!(patch.mapped_axes >> axis & 1)) continue;
      const Byte* const map = tables.maps + patch.maps[axis];
      const Key* const keys = column<Key>(patch.columns[axis]);
      for (row = 0; row < n_rows; ++row) {
        offsets.of_row[row] += map[keys[row] - kFirstKey<Key>] * Offsets::kPerEntry;
      }
    }
  }

  const Encoding encoding;
  const bool is_narrow;
  const Size stride;
  std::unique_ptr<Line[]> lines;
};

using EntrySums = Eight<float>;

// Eight rows' sums, turned from one row in each to one lane in each.
INLINE void transpose(EntrySums (&sums)[kEntryLanes]) {
#if VECTOR_BYTES >= 32
  __m256 pairs[8], quads[8];
  EACH(i, 4) {
    pairs[2 * i] = _mm256_unpacklo_ps(sums[2 * i].part[0], sums[2 * i + 1].part[0]);
    pairs[2 * i + 1] = _mm256_unpackhi_ps(sums[2 * i].part[0], sums[2 * i + 1].part[0]);
  }
  EACH(i, 4) {
    const int from = i / 2 * 4 + i % 2;
    quads[2 * i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
    quads[2 * i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xee);
  }
  EACH(i, 4) {
    sums[i].part[0] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    sums[i + 4].part[0] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
#else
  float turned[kEntryLanes][kEntryLanes];
  EACH(row, kEntryLanes)
    EACH(lane, kEntryLanes) turned[lane][row] = sums[row][lane];
  EACH(lane, kEntryLanes) sums[lane] = EntrySums::from(turned[lane]);
#endif
}

// 0 in the lanes that are flushed, and 1 in the others.
INLINE EntrySums kept_lanes(Word flushed) {
  static constexpr auto kByHalf = [] {
    std::array<float, 16 * 4> kept{};
    for (int i = 0; i < 16 * 4; ++i) kept[i] = !(i / 4 >> i % 4 & 1);
    return kept;
  }();
  float kept[kEntryLanes];
  EACH(half, 2) memcpy(kept + 4 * half, &kByHalf[4 * (flushed >> 4 * half & 15)], sizeof kept / 2);
  return EntrySums::from(kept);
}

inline Word most_slots_of_a_chunk(const LookupTables& tables) {
  Word most = 0;
  for (Word i = 0; i < tables.n_chunks; ++i) most = std::max(most, tables.chunks[i].n_slots);
  return most;
}

class TableReader {
 public:
  TableReader(const LookupTables& tables, const Encoding& encoding, Size capacity)
      : tables(tables),
        keys(encoding, capacity),
        lanes(new EntrySums[capacity]),
        unfinished_stride(capacity / kEntryLanes | 1),
        unfinished(new EntrySums[unfinished_stride * most_slots_of_a_chunk(tables)]) {}

  // Writes each folded slot's sums for the rows, with `stride` floats from one slot to the next.
  void read(const Rows& rows, Size first_row, int count, float* slots, Size stride) {
    keys.load(rows, first_row, count);
    const FlushToZero flush_to_zero;
    is_written.assign(tables.n_folded_slots, false);
    std::fill_n(lanes.get(), padded(count), EntrySums{});
    for (const Chunk* chunk = tables.chunks; chunk < tables.chunks + tables.n_chunks; ++chunk) {
      for (const Patch* patch = tables.patches + chunk->begin;
           patch < tables.patches + chunk->end;) {
        int n = 0;
        do {
          keys.find_entries(tables, patch[n], offsets[n]);
        } while (!patch[n++].flushed_lanes && n < kAtOnce);
        add_entries<kAtOnce>(patch, n);
        patch += n;
        if (patch[-1].flushed_lanes) flush(patch[-1], chunk->first_slot, slots, stride);
      }
    }
  }

 private:
  static constexpr int kAtOnce = 8;  // patches, for which each sum is loaded and stored only once

  template <int Count>
  void add_entries(const Patch* patches, int count) {
    if constexpr (Count > 1) {
      if (count < Count) return add_entries<Count - 1>(patches, count);
    }
    const float* table[Count];
    EACH(i, Count) table[i] = tables.entries[patches[i].first_entry].lanes;
    EntrySums* const sums = lanes.get();
    const int n_rows = keys.n_rows;
    for (int row = 0; row < n_rows; ++row) {
      EntrySums sum = sums[row];
      EACH(i, Count) sum = sum + EntrySums::from(table[i] + 2 * Size(offsets[i].of_row[row]));
      sums[row] = sum;
    }
  }

  void flush(const Patch& patch, Word first_slot, float* slots, Size stride) {
    const Word flushed = patch.flushed_lanes, first = patch.first_flushes,
               last = patch.last_flushes;
    // A lane's sums take in its slot's so far. They then go back there, or to the folded slot.
    const float* from[kEntryLanes] = {};
    float* to[kEntryLanes] = {};
    Word adds_to_folded = 0;
    EACH(lane, kEntryLanes) {
      if (!(flushed >> lane & 1)) continue;
      const Word slot = patch.slots[lane], folded = tables.folded_slots[slot];
      from[lane] = to[lane] =
          reinterpret_cast<float*>(&unfinished[(slot - first_slot) * unfinished_stride]);
      if (!(last >> lane & 1)) continue;
      to[lane] = slots + folded * stride;
      adds_to_folded |= std::exchange(is_written[folded], true) << lane;
    }
    const EntrySums keep = kept_lanes(flushed);
    EntrySums* const sums = lanes.get();
    const int n_rows = padded(keys.n_rows);
    for (int row = 0; row < n_rows; row += kEntryLanes) {
      EntrySums turned[kEntryLanes];
      EACH(i, kEntryLanes) turned[i] = sums[row + i], sums[row + i] = turned[i] * keep;
      transpose(turned);
      EACH(lane, kEntryLanes) {
        if (!(flushed >> lane & 1)) continue;
        if (!(first >> lane & 1)) turned[lane] = turned[lane] + EntrySums::from(from[lane] + row);
        if (adds_to_folded >> lane & 1) turned[lane] += EntrySums::from(to[lane] + row);
        memcpy(to[lane] + row, &turned[lane], sizeof(EntrySums));
      }
    }
  }

  const LookupTables tables;
  KeyBlock keys;
  const std::unique_ptr<EntrySums[]> lanes;  // by row
  const Size unfinished_stride;
  const std::unique_ptr<EntrySums[]> unfinished;  // the chunk's slots, until their last flush
  std::vector<Byte> is_written;                   // by folded slot
  Offsets offsets[kAtOnce];
};
