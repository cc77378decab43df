// Table lookups on a GPU. A thread keeps its rows' keys and sums in registers, and its block
// copies the patches to shared memory a page at a time, one page ahead of their use.
//
// Rows want entries at random, and shared memory serves a quarter of a warp at once only from
// different banks. So each entry is copied ENTRY_COPIES times, side by side, and each thread of the
// quarter reads its own 16 bytes of them. With four copies no two threads ever meet in a bank.
#pragma once

#include "common/interleaved.h"
#include "methods/tables/records.h"

#if __CUDA_ARCH__ < 610  // a P100 lacks this instruction
INLINE Word __dp2a_lo(Word halves, Word bytes, Word sum) {
  return sum + (halves & 0xffff) * (bytes & 0xff) + (halves >> 16) * (bytes >> 8 & 0xff);
}
#endif

constexpr int kRows = kQuadRows * QUADS;  // of a thread
constexpr int kStagedEntry = sizeof(Entry) * ENTRY_COPIES;

struct alignas(128) Page {
  float4 entries[PAGE_PATCHES * kMostEntries * kStagedEntry / sizeof(float4)];
  Patch patches[PAGE_PATCHES];
};
static_assert(sizeof(Page) == PAGE_BYTES, "as Python counted");

INLINE void start_copy(void* to, const void* from) {
#if __CUDA_ARCH__ >= 800
  const Word address = Word(__cvta_generic_to_shared(to));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from));
#else
  *static_cast<float4*>(to) = *static_cast<const float4*>(from);
#endif
}

// Waits for the block's copies, and for its threads to be done with the other page.
INLINE void finish_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
}

INLINE void stage(Page& page, const LookupTables& tables, Word first_patch, Word n_patches,
                  Word first_entry, Word end_entry) {
  constexpr Word kPieces = kStagedEntry / sizeof(float4), kAtOnce = TABLE_THREADS / kPieces;
  const float4* from =
      reinterpret_cast<const float4*>(tables.entries + first_entry) + threadIdx.x % 2;
  NO_UNROLL for (Word i = threadIdx.x / kPieces; i < end_entry - first_entry; i += kAtOnce) {
    start_copy(&page.entries[i * kPieces + threadIdx.x % kPieces], from + 2 * i);
  }
  if (threadIdx.x < n_patches * (sizeof(Patch) / sizeof(float4))) {
    start_copy(reinterpret_cast<float4*>(page.patches) + threadIdx.x,
               reinterpret_cast<const float4*>(tables.patches + first_patch) + threadIdx.x);
  }
}
static_assert(sizeof(Patch) * PAGE_PATCHES <= sizeof(float4) * TABLE_THREADS, "one copy a thread");

// Two rows' keys, or the numbers of their entries. Small integers, read as half-precision numbers,
// are in proportion to themselves, so each instruction here serves both rows.
using TwoRows = Word;

INLINE TwoRows climb(TwoRows entries, TwoRows keys, Word step) {
  asm("{ .reg .b16 first_key, rise; .reg .b32 first_keys, rises, reached;\n"
      "  mov.b32 {first_key, rise}, %2;\n"
      "  mov.b32 first_keys, {first_key, first_key};\n"
      "  abs.f16x2 first_keys, first_keys;\n"
      "  mov.b32 rises, {rise, rise};\n"
      "  set.ge.f16x2.f16x2 reached, %1, first_keys;\n"
      "  fma.rn.f16x2 %0, reached, rises, %0; }"
      : "+r"(entries)
      : "r"(keys), "r"(step));
  return entries;
}

// Where a thread's rows have their keys and their slots, for each of its quads.
struct Places {
  const Short* keys;
  float* slots;
  Size next_quad_keys, next_quad_slots;
};

class TableReader {
 public:
  INLINE TableReader(const Places& places, const Byte* maps) : places(places), maps(maps) {}

  INLINE void read(const Page& page, Word first_entry, const Patch& patch) {
    // What every patch needs, in one load.
    struct Head {
      Byte stepped_axes, mapped_axes, new_axes, flushed_lanes, first_flushes, n_steps;
      Word first_entry, first_step;
    };
    const auto head = bit_cast<Head>(*reinterpret_cast<const uint4*>(&patch));
    if (head.new_axes) load_keys(patch, head.new_axes);
    TwoRows entries[kRows / 2] = {};
    climb_steps(patch, head.stepped_axes, head.first_step, entries);
    if (RARELY(head.mapped_axes)) read_maps(patch, head.mapped_axes, entries);
    add_entries(page, head.first_entry - first_entry, entries);
    if (head.flushed_lanes) flush(patch, head.flushed_lanes, head.first_flushes);
  }

 private:
  INLINE void load_keys(const Patch& patch, Word axes) {
    EACH(axis, kMostAxes) {
      if (!(axes >> axis & 1)) continue;
      const Short* column = places.keys + Size(patch.columns[axis]) * kTileRows;
      EACH(quad, QUADS) {
        const uint2 four =
            __ldg(reinterpret_cast<const uint2*>(column + quad * places.next_quad_keys));
        keys[axis][2 * quad] = four.x, keys[axis][2 * quad + 1] = four.y;
      }
    }
  }

  INLINE void climb_steps(const Patch& patch, Word axes, Word step,
                          TwoRows (&entries)[kRows / 2]) const {
    const Word* next = reinterpret_cast<const Word*>(patch.steps);
    EACH(axis, kMostAxes) {
      NO_UNROLL for (bool is_done = !(axes >> axis & 1); !is_done; step = *++next) {
        EACH(i, kRows / 2) entries[i] = climb(entries[i], keys[axis][i], step);
        is_done = step & kSign;
      }
    }
  }

  INLINE void read_maps(const Patch& patch, Word axes, TwoRows (&entries)[kRows / 2]) const {
    EACH(axis, kMostAxes) {
      if (!(axes >> axis & 1)) continue;
      const Byte* map = maps + patch.maps[axis];
      EACH(i, kRows / 2) {
        const TwoRows both = keys[axis][i];
        entries[i] += __ldg(map + (both & 0xffff)) | __ldg(map + (both >> 16)) << 16;
      }
    }
  }

  // An odd thread reads an entry's halves the other way round, and so holds its sums that way.
  INLINE void add_entries(const Page& page, Word first_entry, const TwoRows (&entries)[kRows / 2]) {
    const Word start = Word(__cvta_generic_to_shared(page.entries)) + first_entry * kStagedEntry +
                       threadIdx.x * Word(sizeof(float4)) % kStagedEntry;
    EACH(row, kRows) {
      const Word address = __dp2a_lo(entries[row / 2], Word(kStagedEntry) << row % 2 * 8, start);
      EACH(half, 2) {
        const float4 four =
            *static_cast<const float4*>(__cvta_shared_to_generic(address ^ half * 16));
        float (&to)[4] = sums[row][half];
        to[0] += four.x, to[1] += four.y, to[2] += four.z, to[3] += four.w;
      }
    }
  }

  INLINE void flush(const Patch& patch, Word lanes, Word first_flushes) {
    EACH(lane, kEntryLanes) {
      if (!(lanes >> lane & 1)) continue;
      const bool is_second = (lane / 4 ^ threadIdx.x) & 1;
      float* slot = places.slots + Size(patch.slots[lane]) * kTileRows;
      EACH(quad, QUADS) {
        float four[kQuadRows];
        EACH(i, kQuadRows) {
          float& first = sums[kQuadRows * quad + i][0][lane % 4];
          float& second = sums[kQuadRows * quad + i][1][lane % 4];
          four[i] = is_second ? second : first;
          first = is_second ? first : 0, second = is_second ? 0 : second;
        }
        put(slot + quad * places.next_quad_slots, four, first_flushes >> lane & 1);
      }
    }
  }

  // No other thread touches these sums, so the order is fixed. An atomic add is used because,
  // unlike a load and a store, it does not make the thread wait for global memory.
  static INLINE void put(float* to, const float (&four)[kQuadRows], bool is_first) {
    const float4 vector{four[0], four[1], four[2], four[3]};
    if (is_first) {
      __stcg(reinterpret_cast<float4*>(to), vector);
    } else {
#if __CUDA_ARCH__ >= 900
      atomicAdd(reinterpret_cast<float4*>(to), vector);
#else
      EACH(i, kQuadRows) atomicAdd(to + i, four[i]);
#endif
    }
  }

  const Places places;
  const Byte* const maps;
  TwoRows keys[kMostAxes][kRows / 2];
  float sums[kRows][2][4] = {};
};

// Takes the block's rows through a chunk. A thread with no rows only helps to copy.
INLINE void read_chunk(const LookupTables& tables, const Chunk& chunk, const Places& places,
                       bool has_rows) {
  extern __shared__ Page pages[];
  const auto patches_from = [&](Word patch) { return min(Word(PAGE_PATCHES), chunk.end - patch); };
  const auto entry_at = [&](Word patch) {
    return tables.patches[min(patch, chunk.end)].first_entry;
  };
  Word next_entry = entry_at(chunk.begin + PAGE_PATCHES);
  Word end_entry = entry_at(chunk.begin + 2 * PAGE_PATCHES);
  stage(pages[0], tables, chunk.begin, patches_from(chunk.begin), entry_at(chunk.begin),
        next_entry);

  TableReader reader(places, tables.maps);
  for (Word patch = chunk.begin, turn = 0; patch < chunk.end; patch += PAGE_PATCHES, turn ^= 1) {
    finish_copies();
    if (const Word next = patch + PAGE_PATCHES; next < chunk.end) {
      stage(pages[turn ^ 1], tables, next, patches_from(next), next_entry, end_entry);
      next_entry = end_entry, end_entry = entry_at(next + 2 * PAGE_PATCHES);
    }
    if (!has_rows) continue;
    const Page& page = pages[turn];
    const Word first_entry = page.patches[0].first_entry, n_patches = patches_from(patch);
    NO_UNROLL for (Word i = 0; i < n_patches; ++i) reader.read(page, first_entry, page.patches[i]);
  }
}
