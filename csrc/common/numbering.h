// Numbers distinct keys from 0, in the order in which they are first met.
#pragma once

#include <vector>

#include "common/lanes.h"

class Numbering {
 public:
  Word operator()(Size key) {
    Word& slot = slots[place_of(key)];
    if (slot != kEmpty) return slot;
    slot = Word(keys.size());
    keys.push_back(key);
    if (4 * keys.size() > slots.size()) grow();
    return Word(keys.size() - 1);
  }

  // Adds no key, so threads may share it. Returns ~0 for a key that has not been met.
  Word known(Size key) const { return slots[place_of(key)]; }

  std::vector<Size> keys;  // by number

 private:
  static constexpr Word kEmpty = ~0u;

  // The table is open-addressed, which is several times as fast as std::unordered_map.
  Size place_of(Size key) const {
    Size at = (key ^ key >> 29) * 0x9e3779b97f4a7c15 >> (64 - bits);
    while (slots[at] != kEmpty && keys[slots[at]] != key) at = (at + 1) & (slots.size() - 1);
    return at;
  }

  void grow() {
    bits += 2;
    slots.assign(Size(1) << bits, kEmpty);
    for (Word number = 0; number < keys.size(); ++number) slots[place_of(keys[number])] = number;
  }

  int bits = 4;
  std::vector<Word> slots = std::vector<Word>(1 << bits, kEmpty);
};
