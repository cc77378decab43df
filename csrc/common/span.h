// A view of an array that someone else owns, as C++20's std::span is.
#pragma once

#include <stdexcept>

#include "common/lanes.h"

// Python sees the error as a ValueError.
inline void require(bool holds, const char* fault) {
  if (RARELY(!holds)) throw std::invalid_argument(fault);
}

template <class T>
struct Span {
  T* data;
  Size size;

  T& operator[](Size index) const { return data[index]; }
  T* begin() const { return data; }
  T* end() const { return data + size; }

  Span slice(Size first, Size end) const {
    require(first <= end && end <= size, "a range lies outside its array");
    return {data + first, end - first};
  }

  void require_size(Size wanted) const { require(size == wanted, "an array has the wrong shape"); }
};

// Fills a span from its start, and refuses to pass its end.
template <class T>
class Writer {
 public:
  Writer(Span<T> whole, Size first, Size end) : whole(whole), at(first), end(end) {
    whole.slice(first, end);
  }

  Word position() const { return Word(at); }

  void add(const T& item) {
    require(at != end, "an array is too short");
    whole[at++] = item;
  }

 private:
  const Span<T> whole;
  Size at;
  const Size end;
};
