// Hands out a block of working memory in arrays whose sizes are known only as a row is worked on.
#pragma once

#include "common/records.h"

// To give arrays back, take them from a copy of the arena.
struct Arena {
  ArenaLine* next;

  template <class T>
  INLINE T* take(Size count) {
    T* const taken = reinterpret_cast<T*>(next);
    next += (count * sizeof(T) + sizeof(ArenaLine) - 1) / sizeof(ArenaLine);
    return taken;
  }
};
