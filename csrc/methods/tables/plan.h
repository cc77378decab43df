// Plans the tables: the patches, their order, and which term each of their lanes sums.
//
// grids.h shows how leaves become a grid. A grid becomes one patch if it has at most eight terms,
// as it always does without pairs. Otherwise it becomes a patch for each eight.
#pragma once

#include <array>
#include <unordered_map>

#include "layout/pairs.h"
#include "methods/tables/clusters.h"

// What a lane sums: a pair's interaction or, if both of the pair are the same, a player's value.
using PlayerPair = Pair;

// Eight registers, and what each holds.
class Registers {
 public:
  static constexpr int kCount = 8;
  static_assert(kCount == kMostAxes && kCount == kEntryLanes);
  static constexpr Size kFree = ~Size(0);

  Registers() { held.fill(kFree); }

  // kCount if it is not held.
  int find(Size item) const {
    return int(std::find(held.begin(), held.end(), item) - held.begin());
  }

  // Finds a place for each of `items`, and calls evict(place) before one is given to another.
  template <class Evict>
  void hold(Span<const Size> items, Evict&& evict) {
    for (const Size item : items) {
      if (find(item) < kCount) continue;
      int place = find(kFree);
      if (place == kCount) {
        place = 0;
        while (std::count(items.begin(), items.end(), held[place])) ++place;
        evict(place);
      }
      held[place] = item;
    }
  }

  // What is held, with kFree in place of all but `items`.
  std::array<Size, kCount> only(Span<const Size> items) const {
    Registers chosen;
    for (const Size item : items) chosen.held[find(item)] = item;
    return chosen.held;
  }

  std::array<Size, kCount> held;
};

// What a patch's entries are to be filled with.
struct Contents {
  Word grid;
  bool is_first_of_grid;
  std::array<PlayerPair, kEntryLanes> terms;
};

// The plan for a run of trees of one output. It numbers its entries, maps and slots from 0.
class SectionPlan {
 public:
  // The patches, with their entries and maps, take at most `budget` bytes. Many chunks let a few
  // thousand rows keep a whole GPU busy, but each has slots to write and to add up. `is_tabled`
  // has two flags for each of the trees' splits, and is set for the leaves that the plan takes.
  SectionPlan(const TableSource& source, Trees trees, Size budget, double least_chunks,
              Span<Byte> is_tabled)
      : grids(source), source(source), is_tabled(is_tabled), bytes_left(budget) {
    grids.reserve(is_tabled.size / 2);
    Word n_splits = 0;
    for (const OrderedTree& tree : trees) {
      grids.cut_tree(tree, n_splits);
      n_splits += tree.n_splits;
    }
    const int usual_patches_per_grid = source.pairs.wants_all ? 4 : 1;
    // The other eighth of the budget is for the patches themselves, and their maps.
    const Size most_entries = budget / (sizeof(Entry) * usual_patches_per_grid) * 7 / 8;
    grids.keep_within(most_entries);
    grids.merge(most_entries);
    const double grids_per_chunk = std::clamp(grids.all.size() / least_chunks + 1, 32.0, 256.0);
    chunk_length = usual_patches_per_grid * Size(grids_per_chunk);

    patches.reserve(grids.all.size());
    std::vector<Cluster> clusters = form_clusters(grids.all);
    chain_clusters(clusters);
    for (const Cluster& cluster : clusters) add_cluster(cluster);
    end_chunk();
  }

  Grids grids;
  std::vector<Contents> contents;  // by patch
  std::vector<Patch> patches;
  std::vector<Byte> maps;
  std::vector<Chunk> chunks;
  std::vector<PlayerPair> slot_terms;
  Word n_entries = 0;

 private:
  // An axis with more steps than this is quicker to read from a map.
  static constexpr int kMostStepsOnAxis = 12;

  // ---- Which patches there are ----

  // Takes the cluster's terms eight at a time, with a patch for each grid that has any of those.
  void add_cluster(const Cluster& cluster) {
    const std::vector<PlayerPair> terms = terms_of(cluster);
    const Size patches_per_grid = (terms.size() + kEntryLanes - 1) / kEntryLanes;
    std::vector<Word> members;
    for (const Word index : cluster.grids) {
      if (reserve(grids.all[index], patches_per_grid)) members.push_back(index);
    }
    const std::vector<Size> columns(cluster.columns, cluster.columns + cluster.n_columns);
    std::vector<bool> has_patch(members.size());
    for (Size first = 0; first < terms.size(); first += kEntryLanes) {
      const Size n_terms = std::min<Size>(kEntryLanes, terms.size() - first);
      const Span<const PlayerPair> eight{&terms[first], n_terms};
      for (Size i = 0; i < members.size(); ++i) {
        const Grid& grid = grids.all[members[i]];
        const auto is_in_grid = [&](PlayerPair term) { return has_term(grid, term); };
        if (std::none_of(eight.begin(), eight.end(), is_in_grid)) continue;
        if (patches.size() - chunk_start >= chunk_length) end_chunk();
        lanes.hold(eight, [&](int lane) { flush(lane); });
        keys.hold({columns.data(), columns.size()}, [&](int axis) { loaded_axes &= ~(1 << axis); });
        contents.push_back({members[i], !has_patch[i], lanes.only(eight)});
        has_patch[i] = true;
        add_patch(grid);
      }
    }
  }

  // Each player's value, and each wanted pair that some grid has.
  std::vector<PlayerPair> terms_of(const Cluster& cluster) const {
    std::vector<Word> players;
    std::vector<PlayerPair> terms;
    for (Word i = 0; i < cluster.n_columns; ++i) {
      const Word player = player_of(cluster.columns[i]);
      if (std::count(players.begin(), players.end(), player)) continue;
      for (const Word other : players) {
        if (!is_wanted(source.pairs, player, other)) continue;
        const PlayerPair term = pair_of(player, other);
        const auto has_it = [&](Word index) { return has_term(grids.all[index], term); };
        if (std::any_of(cluster.grids.begin(), cluster.grids.end(), has_it)) terms.push_back(term);
      }
      players.push_back(player);
      terms.push_back(pair_of(player, player));
    }
    return terms;
  }

  Word player_of(Word column) const { return source.pairs.columns[column].player; }

  bool has_term(const Grid& grid, PlayerPair term) const {
    const auto has = [&](Word player) {
      return std::any_of(grid.axes, grid.axes + grid.n_axes,
                         [&](const Axis& axis) { return player_of(axis.column) == player; });
    };
    return has(Word(term >> 32)) && has(Word(term));
  }

  // Takes the grid's leaves over from the walk, if the budget has room for it.
  bool reserve(const Grid& grid, Size n_patches) {
    Size bytes = sizeof(Patch) + grid.n_entries * sizeof(Entry);
    const Word mapped = axes_to_map(grid);
    for (Word i = 0; i < grid.n_axes; ++i) {
      if (mapped >> i & 1) bytes += grids.axes.n_keys(grid.axes[i].column);
    }
    if (bytes * n_patches > bytes_left) return false;
    bytes_left -= bytes * n_patches;
    grids.for_each_leaf(grid, [&](const TabledLeaf& leaf) { is_tabled[leaf.edge] = true; });
    return true;
  }

  // ---- How a row finds its entry in a patch ----

  // The set of axes that have too many steps, either alone or together with the others.
  static Word axes_to_map(const Grid& grid) {
    for (int most_steps = kMostStepsOnAxis;; --most_steps) {
      Word mapped = 0, n_steps = 0;
      for (Word i = 0; i < grid.n_axes; ++i) {
        const int own_steps = grid.axes[i].n_runs - 1;
        if (own_steps > most_steps) {
          mapped |= 1 << i;
        } else {
          n_steps += own_steps;
        }
      }
      if (n_steps <= kMostSteps) return mapped;
    }
  }

  // The grid's first axis varies fastest among the entries. The patch has each axis in the place
  // of the register that holds its keys.
  void add_patch(const Grid& grid) {
    Patch& patch = patches.emplace_back();
    patch.first_entry = n_entries;
    n_entries += grid.n_entries;
    const Word mapped = axes_to_map(grid);
    for (int place = 0; place < kMostAxes; ++place) {
      Word i = 0, stride = 1;
      for (; i < grid.n_axes && grid.axes[i].column != keys.held[place]; ++i) {
        stride *= grid.axes[i].n_cells;
      }
      if (i == grid.n_axes) continue;
      patch.columns[place] = grid.axes[i].column;
      patch.new_axes |= ~loaded_axes & 1 << place;
      loaded_axes |= 1 << place;
      if (mapped >> i & 1) {
        add_map(patch, place, grid.axes[i], stride);
      } else {
        add_steps(patch, place, grid.axes[i], stride);
      }
    }
  }

  void add_steps(Patch& patch, int place, const Axis& axis, int stride) {
    const Run* runs = grids.axes.runs_of(axis);
    for (Word i = 1; i < axis.n_runs; ++i) {
      const int rise = (runs[i].cell - runs[i - 1].cell) * stride;
      const bool is_last = i + 1 == axis.n_runs;
      patch.steps[patch.n_steps] = {Short(runs[i].first_key | (is_last ? kSign : 0)),
                                    Short(rise < 0 ? kSign | -rise : rise)};
      patch.step_axes[patch.n_steps++] = Byte(place);
      patch.stepped_axes |= 1 << place;
    }
  }

  void add_map(Patch& patch, int place, const Axis& axis, int stride) {
    const Run* runs = grids.axes.runs_of(axis);
    const Size start = maps.size();
    patch.mapped_axes |= 1 << place;
    patch.maps[place] = Word(start);
    for (Word i = 0; i < axis.n_runs; ++i) {
      const Word end = i + 1 < axis.n_runs ? runs[i + 1].first_key : grids.axes.n_keys(axis.column);
      maps.resize(start + end, Byte(runs[i].cell * stride));
    }
  }

  // ---- Where the lanes' sums go ----

  // Has the latest patch add a lane to its term's slot, and clear it.
  void flush(int lane) {
    const auto [found, is_new] = slot_of.try_emplace(lanes.held[lane], Word(slot_terms.size()));
    if (is_new) slot_terms.push_back(lanes.held[lane]);
    Patch& patch = patches.back();
    patch.slots[lane] = found->second;
    patch.flushed_lanes |= 1 << lane;
    patch.first_flushes |= is_new << lane;
  }

  void mark_last_flushes(const Chunk& chunk) {
    std::vector<bool> is_flushed_later(chunk.n_slots);
    for (Word index = chunk.end; index-- > chunk.begin;) {
      Patch& patch = patches[index];
      for (int lane = kEntryLanes; lane--;) {
        if (!(patch.flushed_lanes >> lane & 1)) continue;
        const Word slot = patch.slots[lane] - chunk.first_slot;
        patch.last_flushes |= !is_flushed_later[slot] << lane;
        is_flushed_later[slot] = true;
      }
    }
  }

  void end_chunk() {
    if (chunk_start == patches.size()) return;
    for (int lane = 0; lane < kEntryLanes; ++lane) {
      if (lanes.held[lane] != Registers::kFree) flush(lane);
    }
    const Word n_slots = Word(slot_of.size()), end = Word(patches.size());
    chunks.push_back({chunk_start, end, Word(slot_terms.size()) - n_slots, n_slots});
    mark_last_flushes(chunks.back());
    chunk_start = end;
    loaded_axes = 0;
    lanes = keys = {};
    slot_of.clear();
  }

  const TableSource& source;
  const Span<Byte> is_tabled;
  Size bytes_left, chunk_length;
  // These are of the chunk so far.
  Word chunk_start = 0, loaded_axes = 0;
  Registers lanes, keys;
  std::unordered_map<PlayerPair, Word> slot_of;
};

// The sections' plans, which are made side by side and then laid end to end.
struct TablePlan {
  struct Section {
    std::unique_ptr<SectionPlan> plan;
    Word output, first_entry;
  };

  TableSource source;
  std::vector<Section> sections;
  Word n_entries = 0;
};

// Section s has the trees from first_trees[s] up to the next section's, and its part of `budget`
// and `least_chunks`. Returns the plan; the patches, maps and chunks of LookupTables; and each
// slot's term and output.
inline auto plan_tables(const TableSource& source, Trees trees, Span<const long long> first_splits,
                        Span<const long long> first_trees, Size budget, double least_chunks,
                        Span<Byte> is_tabled, int n_threads) {
  first_splits.require_size(trees.size + 1);
  auto whole = std::make_unique<TablePlan>();
  whole->source = source;
  whole->sections.resize(first_trees.size - 1);
  in_parallel(whole->sections.size(), n_threads, [&](Size s) {
    const Trees own = trees.slice(first_trees[s], first_trees[s + 1]);
    const Size first = first_splits[first_trees[s]], end = first_splits[first_trees[s + 1]];
    const double share = double(end - first) / first_splits[trees.size];
    whole->sections[s].output = own[0].output;
    whole->sections[s].plan =
        std::make_unique<SectionPlan>(whole->source, own, Size(budget * share),
                                      least_chunks * share, is_tabled.slice(2 * first, 2 * end));
  });

  std::vector<Patch> patches;
  std::vector<Byte> maps;
  std::vector<Chunk> chunks;
  std::vector<PlayerPair> terms;
  std::vector<long long> outputs;
  for (auto& [plan, output, first_entry] : whole->sections) {
    const Word first_patch = Word(patches.size()), first_slot = Word(terms.size());
    first_entry = whole->n_entries;
    whole->n_entries += plan->n_entries;
    for (Patch patch : plan->patches) {
      patch.first_entry += first_entry;
      for (Word& map : patch.maps) map += Word(maps.size());
      for (Word& slot : patch.slots) slot += first_slot;
      patches.push_back(patch);
    }
    for (const Chunk& chunk : plan->chunks) {
      chunks.push_back({first_patch + chunk.begin, first_patch + chunk.end,
                        first_slot + chunk.first_slot, chunk.n_slots});
    }
    maps.insert(maps.end(), plan->maps.begin(), plan->maps.end());
    terms.insert(terms.end(), plan->slot_terms.begin(), plan->slot_terms.end());
    outputs.resize(terms.size(), output);
  }
  patches.emplace_back().first_entry = whole->n_entries;
  return std::tuple(std::move(whole), std::move(patches), std::move(maps), std::move(chunks),
                    std::move(terms), std::move(outputs));
}
