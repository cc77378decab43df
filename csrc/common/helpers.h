// The process's helper threads, which outlast a call so that the next call need not start them.
//
// A helper that has run out of work watches for more for a moment, then sleeps, and at last ends.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

#ifndef _WIN32
#include <pthread.h>
#endif
#if defined(__SSE2__) || defined(_M_X64)
#include <emmintrin.h>
#endif

using Clock = std::chrono::steady_clock;

// Pausing leaves the core to its other thread, which may be the one that is waited for.
inline void wait_a_moment() {
#if defined(__SSE2__) || defined(_M_X64)
  for (int i = 0; i < 100; ++i) _mm_pause();
#endif
  std::this_thread::yield();
}

// Work that any number of helpers can join in, until it is over.
struct Job {
  virtual ~Job() = default;
  virtual void help() = 0;
};

class Helpers {
 public:
  // Every compiled module has its own copy of this pointer. Python points them all to one object.
  static Helpers*& shared() {
    static Helpers* helpers = create();
    return helpers;
  }

  // Asks for helpers, and does not wait for them. They may come late, or not at all.
  void open(const std::shared_ptr<Job>& job, int count) {
    std::unique_lock<std::mutex> held = hold();
    places.insert(places.end(), count, job);
    n_places = places.size(), n_wanted += count;
    call_more(held, 1);
  }

  void close(const std::shared_ptr<Job>& job, int count) {
    const std::unique_lock<std::mutex> held = hold();
    places.erase(std::remove(places.begin(), places.end(), job), places.end());
    n_places = places.size(), n_wanted -= count;
  }

 private:
  // The next job of a call usually comes sooner than a sleeper could wake.
  static constexpr std::chrono::microseconds kWatch{500};
  static constexpr std::chrono::seconds kSleep{5};

  // The object is never destroyed, since helpers may still be asleep when the process ends.
  static Helpers* create() {
    static Helpers* const created = new Helpers;
#ifndef _WIN32
    // A forked child has none of the threads, and one of them may have held the lock.
    pthread_atfork(nullptr, nullptr, [] { new (created) Helpers; });
#endif
    return created;
  }

  // The lock is held so briefly that going to sleep on it would take far longer.
  std::unique_lock<std::mutex> hold() {
    while (!lock.try_lock()) wait_a_moment();
    return {lock, std::adopt_lock};
  }

  // Wakes or starts up to `most` helpers, and releases the lock. Each of them calls two more, so
  // that a job's own thread pays for only one.
  void call_more(std::unique_lock<std::mutex>& held, int most) {
    const int n_lacking = std::min(most, int(places.size()));
    const int n_to_wake = std::min(n_lacking, n_asleep - n_woken);
    const int n_to_start = std::max(0, std::min(n_lacking - n_to_wake, n_wanted - n_threads));
    n_woken += n_to_wake, n_threads += n_to_start;
    held.unlock();
    for (int i = 0; i < n_to_wake; ++i) has_places.notify_one();
    for (int i = 0; i < n_to_start; ++i) {
      try {
        std::thread([this] { serve(); }).detach();
      } catch (const std::exception&) {  // fewer threads do the same work
        const std::unique_lock<std::mutex> held_again = hold();
        --n_threads;
      }
    }
  }

  void serve() {
    for (auto idle_since = Clock::now();;) {
      const auto is_watching = [&] { return Clock::now() - idle_since < kWatch; };
      while (!n_places && is_watching()) wait_a_moment();
      std::unique_lock<std::mutex> held = hold();
      if (!places.empty()) {
        const std::shared_ptr<Job> job = std::move(places.back());
        places.pop_back(), n_places = places.size();
        call_more(held, 2);
        job->help();
      } else if (is_watching()) {
        continue;
      } else if (!sleep(held)) {
        --n_threads;
        return;
      }
      idle_since = Clock::now();
    }
  }

  // Returns whether the helper is wanted again.
  bool sleep(std::unique_lock<std::mutex>& held) {
    ++n_asleep;
    const bool is_woken = has_places.wait_for(held, kSleep, [&] { return n_woken > 0; });
    --n_asleep, n_woken -= is_woken;
    return is_woken;
  }

  std::mutex lock;
  std::condition_variable has_places;
  std::vector<std::shared_ptr<Job>> places;  // a job once for each helper that it still wants
  std::atomic<size_t> n_places{0};
  int n_threads = 0, n_wanted = 0, n_asleep = 0, n_woken = 0;
};
