// The k best of a row's values, for both devices. They are kept as a heap in their own output.
#pragma once

#include "results/records.h"

template <class Number>
class TopValues {
 public:
  INLINE TopValues(const TopJob& job, Size row)
      : job(job),
        values(static_cast<const Number*>(job.values) + row * job.width),
        places(job.top_places + row * job.k),
        top(static_cast<Number*>(job.top_values) + row * job.k) {}

  // Best first, and of equals the earliest. A NaN is passed by.
  // What is left over gets the place -1, and NaN.
  INLINE void select() {
    Word size = 0;
    for (int place = 0; place < int(job.width); ++place) {
      if (!(job.sign ? score(place) > 0 : score(place) >= 0)) continue;
      if (size < job.k) {
        sift_up(size++, place);
      } else if (beats(place, places[0])) {
        sift_down(size, place);
      }
    }
    for (Word end = size; end > 1; --end) {
      const int last = places[end - 1];
      places[end - 1] = places[0];
      sift_down(end - 1, last);
    }
    for (Word i = 0; i < job.k; ++i) {
      if (i >= size) places[i] = -1;
      top[i] = i < size ? values[places[i]] : Number(bit_cast<float>(0x7fc00000u));
    }
  }

 private:
  INLINE double score(int place) const {
    const double value = values[place];
    return job.sign ? job.sign * value : value < 0 ? -value : value;
  }

  INLINE bool beats(int a, int b) const {
    const double score_a = score(a), score_b = score(b);
    return score_a > score_b || (score_a == score_b && a < b);
  }

  // The heap has its worst at the top.
  INLINE void sift_up(Word at, int place) {
    for (; at && beats(places[(at - 1) / 2], place); at = (at - 1) / 2) {
      places[at] = places[(at - 1) / 2];
    }
    places[at] = place;
  }

  INLINE void sift_down(Word size, int place) {
    Word at = 0;
    for (Word child = 1; child < size; at = child, child = 2 * at + 1) {
      child += child + 1 < size && beats(places[child], places[child + 1]);
      if (!beats(place, places[child])) break;
      places[at] = places[child];
    }
    places[at] = place;
  }

  const TopJob& job;
  const Number* const values;
  int* const places;
  Number* const top;
};

INLINE void select_top(const TopJob& job, Size row) {
  job.is_double ? TopValues<double>(job, row).select() : TopValues<float>(job, row).select();
}
