// Pieces of a table, converted and laid end to end by a pool.
#pragma once

#include "common/thread_pool.h"
#include "host/memo.h"

// Numbers of any type and with any strides, to be copied in row order. Or some rows of a column
// that has a memo, as one row of the piece.
struct Piece {
  const char* data;
  char format;  // as in Python's struct module
  int64_t n_rows, n_columns, row_stride, column_stride;
  const ColumnMemo* memo = nullptr;
  int64_t first_row = 0;
};

// A result is larger than the caches, and not read again soon. These stores pass them by.
inline void stream(char* to, const char* from, size_t size) {
#if defined(__SSE2__) || defined(_M_X64)
  constexpr size_t kLine = 64;
  const size_t head = std::min(size, (kLine - reinterpret_cast<uintptr_t>(to) % kLine) % kLine);
  memcpy(to, from, head);
  for (to += head, from += head, size -= head; size >= kLine; to += kLine, from += kLine) {
    const auto line = reinterpret_cast<const __m128i*>(from);
    const __m128i a = _mm_loadu_si128(line), b = _mm_loadu_si128(line + 1);
    const __m128i c = _mm_loadu_si128(line + 2), d = _mm_loadu_si128(line + 3);
    const auto target = reinterpret_cast<__m128i*>(to);
    _mm_stream_si128(target, a), _mm_stream_si128(target + 1, b);
    _mm_stream_si128(target + 2, c), _mm_stream_si128(target + 3, d);
    size -= kLine;
  }
#endif
  memcpy(to, from, size);
}

// Other threads see what this one has streamed only after this.
inline void finish_streams() {
#if defined(__SSE2__) || defined(_M_X64)
  _mm_sfence();
#endif
}

template <class From, class To>
void copy_as(const Piece& piece, int64_t begin, int64_t end, To* to) {
  int64_t row = begin / piece.n_columns, column = begin % piece.n_columns;
  for (int64_t count; begin < end; begin += count, ++row, column = 0) {
    count = std::min(end - begin, piece.n_columns - column);
    const char* from = piece.data + row * piece.row_stride + column * piece.column_stride;
    if (std::is_same_v<From, To> && piece.column_stride == sizeof(From)) {
      memcpy(to + begin, from, count * sizeof(To));
    } else {
      for (int64_t i = 0; i < count; ++i) {
        to[begin + i] = To(*reinterpret_cast<const From*>(from + i * piece.column_stride));
      }
    }
  }
}

constexpr char kPieceFormats[] = "fd?bBhHiIlLqQ";

template <class To>
void copy_range(const Piece& piece, int64_t begin, int64_t end, To* to) {
  switch (piece.format) {
    case 'f': return copy_as<float>(piece, begin, end, to);
    case 'd': return copy_as<double>(piece, begin, end, to);
    case 'b': return copy_as<signed char>(piece, begin, end, to);
    case '?':
    case 'B': return copy_as<unsigned char>(piece, begin, end, to);
    case 'h': return copy_as<short>(piece, begin, end, to);
    case 'H': return copy_as<unsigned short>(piece, begin, end, to);
    case 'i': return copy_as<int>(piece, begin, end, to);
    case 'I': return copy_as<unsigned>(piece, begin, end, to);
    case 'l': return copy_as<long>(piece, begin, end, to);
    case 'L': return copy_as<unsigned long>(piece, begin, end, to);
    case 'q': return copy_as<long long>(piece, begin, end, to);
    case 'Q': return copy_as<unsigned long long>(piece, begin, end, to);
  }
}

// Lays the pieces end to end at `to`. Returns, by piece, the rows that its memo could not read.
template <class To>
std::vector<std::vector<int64_t>> concatenate(ThreadPool& pool, const std::vector<Piece>& pieces,
                                              To* to) {
  struct Task {
    size_t piece;
    int64_t begin, end;
    To* to;
    std::vector<int64_t> unknown_rows;
  };
  std::vector<Task> tasks;
  for (size_t i = 0; i < pieces.size(); ++i) {
    const int64_t size = pieces[i].n_rows * pieces[i].n_columns;
    const int64_t step = pieces[i].memo ? 8192 : (128 << 10) / sizeof(To);
    for (int64_t begin = 0; begin < size; begin += step) {
      tasks.push_back({i, begin, std::min(begin + step, size), to, {}});
    }
    to += size;
  }
  const bool is_result = pool.is_within_output(to);
  if (is_result) pool.map_up_to(to);
  pool.share(tasks.size(), [&](int64_t i) {
    Task& task = tasks[i];
    const Piece& piece = pieces[task.piece];
    const bool is_long_run = piece.n_rows == 1 && piece.column_stride == 1 && tasks.size() > 1;
    if (is_result && sizeof(To) == 1 && is_long_run) {
      char* const bytes = reinterpret_cast<char*>(task.to);
      stream(bytes + task.begin, piece.data + task.begin, task.end - task.begin);
      return finish_streams();
    }
    if (!piece.memo) return copy_range(piece, task.begin, task.end, task.to);
    piece.memo->read(piece.first_row + task.begin, piece.first_row + task.end, task.to + task.begin,
                     task.unknown_rows);
  });
  std::vector<std::vector<int64_t>> unknown_rows(pieces.size());
  for (const Task& task : tasks) {
    auto& rows = unknown_rows[task.piece];
    rows.insert(rows.end(), task.unknown_rows.begin(), task.unknown_rows.end());
  }
  return unknown_rows;
}
