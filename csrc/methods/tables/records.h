// The table method: what the walk would work out for each row is worked out once, and looked up.
//
// A leaf's values depend only on which of its path's features a row agrees with. A patch is a set
// of leaves. Their conditions cut each feature, or axis, into a few cells, so the patch's values
// are one table with an entry for each combination of cells. An entry has a lane for each of eight
// terms: a feature's value, or a pair's. Patches that follow one another mostly have the same
// terms in the same lanes, so a row's sums stay in registers until a lane is flushed to its slot.
#pragma once

#include "common/records.h"
#include "layout/records.h"

inline constexpr int kEntryLanes = 8, kMostAxes = 8, kMostEntries = 256, kMostSteps = 32;
// Keys are compared as half-precision numbers on a GPU, and the next bit pattern is infinity.
inline constexpr Word kMostTableKeys = 0x7c00;

inline constexpr int kQuadRows = 4;  // the neighbouring rows that a GPU moves as one vector

struct alignas(32) Entry {
  float lanes[kEntryLanes];
};

inline constexpr Short kSign = 0x8000;  // of a half-precision number

// A row's entry is the sum of `rise` over the steps whose `first_key` its key has reached.
struct alignas(4) Step {
  Short first_key;  // with kSign set on an axis's last step
  Short rise;       // as sign and magnitude

  INLINE int key() const { return first_key & ~kSign; }
  INLINE int signed_rise() const { return rise & kSign ? kSign - rise : rise; }
};

struct alignas(16) Patch {
  // Sets of axes: those with steps, those with a map instead, and those whose keys are not at hand.
  Byte stepped_axes, mapped_axes, new_axes;
  // Sets of lanes: those to flush after this patch, and of those the first to their slot.
  Byte flushed_lanes, first_flushes;
  Byte n_steps;
  Byte last_flushes;  // of the flushed lanes, those that are the last to their slot
  Word first_entry;
  Step steps[kMostSteps];  // axis after axis
  Byte step_axes[kMostSteps];
  Word columns[kMostAxes];
  Word maps[kMostAxes];  // where in LookupTables::maps the axis has its share of the entry, by key
  Word slots[kEntryLanes];
};

struct LookupTables {
  const Chunk* chunks;
  const Patch* patches;  // and one more, for where the last one's entries end
  const Entry* entries;
  const Byte* maps;
  // A GPU reads chunks side by side, so each has slots of its own. A CPU reads one after another,
  // and folds each finished slot into the one for its term.
  const Word* folded_slots;
  Word n_chunks, n_folded_slots;
};

// ---- What tables are built from ----

inline constexpr int kMostPoints = 4;  // enough for kMostAxes features
struct Quadrature {
  double t[kMostPoints], weight[kMostPoints];
  Word n_points;
};

struct TableSource {
  PairChoice pairs;
  const Word* sets;
  const Quadrature* rules;  // by the number of features on a path
  Word key_shift;
};
