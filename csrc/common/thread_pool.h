// One call's share of the helpers, for its tasks: laying out trees, explaining rows or copying.
//
// One thread copies far more slowly than a GPU transfers. Between copies the pool maps the pages of
// the fresh output array, which would otherwise cost more than filling them.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>

#include "common/helpers.h"

class ThreadPool {
 public:
  static constexpr uintptr_t kSmallPage = 4096, kPage = 2 << 20;

  // The calling thread is one of the `n_threads`.
  ThreadPool(int n_threads, char* output, size_t output_size)
      : board(std::make_shared<Board>(reinterpret_cast<uintptr_t>(output), output_size)),
        n_helpers(n_threads - 1) {
    if (n_helpers > 0) Helpers::shared()->open(board, n_helpers);
  }

  ~ThreadPool() {
    board->is_stopped = true;
    if (n_helpers > 0) Helpers::shared()->close(board, n_helpers);
    while (board->n_mapping) wait_a_moment();
  }

  bool is_within_output(const void* end) const {
    const uintptr_t address = reinterpret_cast<uintptr_t>(end);
    return board->output_start < address && address <= board->output_end;
  }

  // Must come before any write to the output, since mapping writes to it too.
  void map_up_to(const void* end) {
    while (n_mapped < board->pages_before(reinterpret_cast<uintptr_t>(end))) {
      if (board->is_mapped[n_mapped]) {
        ++n_mapped;
      } else if (board->has_helper || !map_page(*board)) {
        wait_a_moment();
      }
    }
  }

  // Calls task(i) for each i below `count`, and returns when all are done.
  void share(int64_t count, const std::function<void(int64_t)>& task) {
    board->task = &task;
    board->unfinished = count;
    board->unclaimed = count;
    while (take_task(*board)) continue;
    for (const auto since = Clock::now(); board->unfinished;) wait_patiently(since);
    if (board->lacks_memory.exchange(false)) throw std::bad_alloc();
  }

 private:
  // What the threads share. It lasts as long as any of them.
  struct Board : Job {
    Board(uintptr_t start, size_t size)
        : output_start(start), output_end(start + size), is_mapped(pages_before(output_end)) {}

    void help() override {
      has_helper = true;
      for (auto last_busy = Clock::now(); !is_stopped;) {
        if (take_task(*this) || map_page(*this)) {
          last_busy = Clock::now();
        } else {
          wait_patiently(last_busy);
        }
      }
    }

    size_t pages_before(uintptr_t end) const {
      return (end + kPage - 1) / kPage - output_start / kPage;
    }

    const uintptr_t output_start, output_end;
    std::vector<std::atomic<bool>> is_mapped;
    std::atomic<size_t> next_page{0};
    const std::function<void(int64_t)>* task = nullptr;
    std::atomic<int64_t> unclaimed{0}, unfinished{0}, n_mapping{0};
    std::atomic<bool> has_helper{false}, lacks_memory{false}, is_stopped{false};
  };

  // The next task usually comes sooner than a sleeper wakes. After a while it is better to sleep.
  static void wait_patiently(Clock::time_point since) {
    if (Clock::now() - since < std::chrono::milliseconds(1)) return wait_a_moment();
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }

  static bool take_task(Board& board) {
    int64_t left = board.unclaimed;
    while (left > 0 && !board.unclaimed.compare_exchange_weak(left, left - 1)) continue;
    if (left <= 0) return false;
    try {
      (*board.task)(left - 1);
    } catch (const std::bad_alloc&) {
      board.lacks_memory = true;
    }
    --board.unfinished;
    return true;
  }

  // By touching it. Linux has a call for this, but that keeps new threads from starting meanwhile.
  static bool map_page(Board& board) {
    if (board.next_page >= board.is_mapped.size()) return false;
    const size_t page = board.next_page++;
    if (page >= board.is_mapped.size()) return false;
    const uintptr_t first = (board.output_start / kPage + page) * kPage;
    const uintptr_t end = std::min(first + kPage, board.output_end);
    ++board.n_mapping;
    for (uintptr_t at = std::max(first, board.output_start); at < end && !board.is_stopped;) {
      *reinterpret_cast<volatile char*>(at) = 0;
      at += kSmallPage - at % kSmallPage;
    }
    --board.n_mapping;
    return board.is_mapped[page] = true;
  }

  const std::shared_ptr<Board> board;
  const int n_helpers;
  size_t n_mapped = 0;  // of the first pages, as far as the caller has seen
};
