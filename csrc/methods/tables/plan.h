// Plans the tables of some trees of one output: the patches, their order, and their lanes.
#pragma once

#include <array>
#include <unordered_map>

#include "methods/tables/groups.h"

// A player's value, if the two are the same, or else a pair's. The lower player is the high word.
using Term = Size;
inline Term term_of(Word a, Word b) { return Size(std::min(a, b)) << 32 | std::max(a, b); }

// Eight registers, and what each holds.
class Registers {
 public:
  static constexpr int kCount = 8;
  static_assert(kCount == kMostAxes && kCount == kEntryLanes);
  static constexpr Size kFree = ~Size(0);

  Registers() { held.fill(kFree); }

  int find(Size item) const {
    return int(std::find(held.begin(), held.end(), item) - held.begin());
  }

  // Finds a place for each of `items`, and calls evict(place) before one is given to another.
  template <class Evict>
  void hold(const std::vector<Size>& items, Evict&& evict) {
    for (const Size item : items) {
      if (find(item) < kCount) continue;
      int place = find(kFree);
      if (place == kCount) {
        for (place = 0; std::count(items.begin(), items.end(), held[place]);) ++place;
        evict(place);
      }
      held[place] = item;
    }
  }

  std::array<Size, kCount> only(const std::vector<Size>& items) const {
    Registers chosen;
    for (const Size item : items) chosen.held[find(item)] = item;
    return chosen.held;
  }

  std::array<Size, kCount> held;
};

// What a patch's entries are to be filled with.
struct Contents {
  Word draft;
  bool is_first_of_draft;  // a draft with more than eight terms becomes several patches
  std::array<Term, kEntryLanes> terms;
};

class TablePlan {
 public:
  // The patches, with their entries and maps, take at most `budget` bytes. Many chunks let a few
  // thousand rows keep a whole GPU busy, but each has slots to write and to add up.
  TablePlan(const TableSource& source, Word first_split, Word end_split, Size budget,
            double least_chunks)
      : source(source), drafts(this->source), bytes_left(budget) {
    drafts.cut_trees(first_split, end_split);
    const int n_sheets = source.wants_all_pairs ? 4 : 1;  // the usual number
    const Size most_entries = budget / (sizeof(Entry) * n_sheets) * 7 / 8;
    drafts.keep_within(most_entries);
    drafts.merge(most_entries);
    chunk_length = n_sheets * Size(std::clamp(drafts.all.size() / least_chunks + 1, 32.0, 256.0));
    std::vector<Group> groups = form_groups(drafts.all);
    chain_groups(groups);
    for (const Group& group : groups) add_group(group);
    end_chunk();
  }

  const TableSource source;
  Drafts drafts;
  std::vector<Contents> contents;  // by patch
  std::vector<Patch> patches;
  std::vector<Byte> maps;
  std::vector<Chunk> chunks;
  std::vector<Term> slot_terms;
  Word n_entries = 0;

 private:
  // An axis with more steps than this is quicker to read from a map.
  static constexpr int kMostStepsOnAxis = 12;

  // The group's terms are dealt onto sheets of eight, and each sheet gets a patch of each draft
  // that has one of its terms. Without pairs there is one sheet.
  void add_group(const Group& group) {
    const std::vector<Term> terms = terms_of(group);
    const Size n_sheets = (terms.size() + kEntryLanes - 1) / kEntryLanes;
    std::vector<Word> members;
    for (const Word index : group.drafts) {
      if (reserve(drafts.all[index], n_sheets)) members.push_back(index);
    }
    const std::vector<Size> columns(group.columns, group.columns + group.n_columns);
    std::vector<bool> is_started(members.size());
    for (Size first = 0; first < terms.size(); first += kEntryLanes) {
      const std::vector<Term> sheet(
          terms.begin() + first, terms.begin() + std::min<Size>(first + kEntryLanes, terms.size()));
      bool is_held = false;
      for (Size i = 0; i < members.size(); ++i) {
        const Draft& draft = drafts.all[members[i]];
        if (std::none_of(sheet.begin(), sheet.end(), [&](Term t) { return has_term(draft, t); })) {
          continue;
        }
        if (patches.size() - chunk_start >= chunk_length) end_chunk(), is_held = false;
        if (!is_held) {
          lanes.hold(sheet, [&](int lane) { flush(lane); });
          keys.hold(columns, [&](int axis) { loaded_axes &= ~(1 << axis); });
          is_held = true;
        }
        contents.push_back({members[i], !is_started[i], lanes.only(sheet)});
        is_started[i] = true;
        add_patch(draft);
      }
    }
  }

  std::vector<Term> terms_of(const Group& group) const {
    std::vector<Word> players;
    std::vector<Term> terms;
    for (Word i = 0; i < group.n_columns; ++i) {
      const Word player = source.columns[group.columns[i]].player;
      if (std::count(players.begin(), players.end(), player)) continue;
      for (const Word other : players) {
        const Term term = term_of(player, other);
        const auto is_in = [&](Word index) { return has_term(drafts.all[index], term); };
        if (is_wanted(player, other) &&
            std::any_of(group.drafts.begin(), group.drafts.end(), is_in)) {
          terms.push_back(term);
        }
      }
      players.push_back(player), terms.push_back(term_of(player, player));
    }
    return terms;
  }

  bool is_wanted(Word a, Word b) const {
    if (source.groups[a] == source.groups[b]) return false;
    const Size* listed = source.listed_pairs;
    return source.wants_all_pairs ||
           std::binary_search(listed, listed + source.n_listed_pairs,
                              term_of(Word(source.groups[a]), Word(source.groups[b])));
  }

  bool has_term(const Draft& draft, Term term) const {
    const auto has = [&](Word player) {
      return std::any_of(draft.axes, draft.axes + draft.n_axes, [&](const Axis& axis) {
        return source.columns[axis.column].player == player;
      });
    };
    return has(Word(term >> 32)) && has(Word(term));
  }

  // Takes the draft's leaves over from the walk, if the budget has room for it.
  bool reserve(const Draft& draft, Size n_sheets) {
    Size bytes = sizeof(Patch) + draft.n_entries * sizeof(Entry);
    const Word mapped = axes_to_map(draft);
    for (Word i = 0; i < draft.n_axes; ++i) {
      if (mapped >> i & 1) bytes += drafts.axes.n_keys(draft.axes[i].column);
    }
    if (bytes * n_sheets > bytes_left) return false;
    bytes_left -= bytes * n_sheets;
    drafts.for_each_leaf(draft, [&](const TabledLeaf& leaf) { source.is_tabled[leaf.edge] = 1; });
    return true;
  }

  static Word axes_to_map(const Draft& draft) {
    for (int most_steps = kMostStepsOnAxis;; --most_steps) {
      Word mapped = 0, n_steps = 0;
      for (Word i = 0; i < draft.n_axes; ++i) {
        const int own = draft.axes[i].n_runs - 1;
        own > most_steps ? mapped |= 1 << i : n_steps += own;
      }
      if (n_steps <= kMostSteps) return mapped;
    }
  }

  // The draft's first axis varies fastest among the entries.
  void add_patch(const Draft& draft) {
    Patch& patch = patches.emplace_back();
    patch.first_entry = n_entries;
    n_entries += draft.n_entries;
    const Word mapped = axes_to_map(draft);
    for (int place = 0; place < kMostAxes; ++place) {
      Word i = 0, stride = 1;
      while (i < draft.n_axes && draft.axes[i].column != keys.held[place]) {
        stride *= draft.axes[i++].n_cells;
      }
      if (i == draft.n_axes) continue;
      patch.columns[place] = draft.axes[i].column;
      patch.new_axes |= ~loaded_axes & 1 << place;
      loaded_axes |= 1 << place;
      mapped >> i & 1 ? add_map(patch, place, draft.axes[i], stride)
                      : add_steps(patch, place, draft.axes[i], stride);
    }
  }

  void add_steps(Patch& patch, int place, const Axis& axis, int stride) {
    const Run* runs = drafts.axes.runs_of(axis);
    for (Word i = 1; i < axis.n_runs; ++i, ++patch.n_steps) {
      const int rise = (runs[i].cell - runs[i - 1].cell) * stride;
      patch.steps[patch.n_steps] = {Short(runs[i].first_key | (i + 1 == axis.n_runs ? kSign : 0)),
                                    Short(rise < 0 ? kSign | -rise : rise)};
      patch.step_axes[patch.n_steps] = Byte(place);
      patch.stepped_axes |= 1 << place;
    }
  }

  void add_map(Patch& patch, int place, const Axis& axis, int stride) {
    const Run* runs = drafts.axes.runs_of(axis);
    patch.mapped_axes |= 1 << place;
    const Size start = patch.maps[place] = Word(maps.size());
    for (Word i = 0; i < axis.n_runs; ++i) {
      const Word end =
          i + 1 < axis.n_runs ? runs[i + 1].first_key : drafts.axes.n_keys(axis.column);
      maps.resize(start + end, Byte(runs[i].cell * stride));
    }
  }

  // After the latest patch.
  void flush(int lane) {
    const auto [found, is_new] = slot_of.try_emplace(lanes.held[lane], Word(slot_terms.size()));
    if (is_new) slot_terms.push_back(lanes.held[lane]);
    Patch& patch = patches.back();
    patch.slots[lane] = found->second;
    patch.flushed_lanes |= 1 << lane;
    patch.first_flushes |= is_new << lane;
  }

  void end_chunk() {
    if (chunk_start == patches.size()) return;
    for (int lane = 0; lane < kEntryLanes; ++lane) {
      if (lanes.held[lane] != Registers::kFree) flush(lane);
    }
    const Word n_slots = Word(slot_of.size()), end = Word(patches.size());
    chunks.push_back({chunk_start, end, Word(slot_terms.size()) - n_slots, n_slots});
    chunk_start = end, lanes = keys = {}, loaded_axes = 0;
    slot_of.clear();
  }

  Size bytes_left, chunk_length;
  // The chunk so far.
  Word chunk_start = 0, loaded_axes = 0;
  Registers lanes, keys;
  std::unordered_map<Term, Word> slot_of;
};
