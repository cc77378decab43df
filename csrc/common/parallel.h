// Shares independent tasks among the calling thread and some helpers.
#pragma once

#include <exception>

#include "common/lanes.h"
#include "common/thread_pool.h"

// Calls task(i) for each i below `count`. If several throw, the first one's error is passed on,
// so that it does not depend on the number of threads.
inline void in_parallel(Size count, int n_threads, const std::function<void(Size)>& task) {
  if (n_threads <= 1 || count <= 1) {
    for (Size i = 0; i < count; ++i) task(i);
    return;
  }
  std::vector<std::exception_ptr> errors(count);
  ThreadPool(int(std::min<Size>(n_threads, count)), nullptr, 0).share(count, [&](int64_t i) {
    try {
      task(i);
    } catch (...) {
      errors[i] = std::current_exception();
    }
  });
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

// Calls task(begin, end) for runs of items that together cover `count` of them. An item takes
// about as long as visiting n_nodes(item) nodes of a tree.
inline void in_parallel_runs(Size count, int n_threads, const std::function<Size(Size)>& n_nodes,
                             const std::function<void(Size, Size)>& task) {
  constexpr Size kLeastNodes = 8192;  // fewer take no longer than waking a helper
  constexpr Size kRunsPerThread = 4;  // which evens out the threads' finishing times
  Size total = 0;
  for (Size item = 0; item < count; ++item) total += n_nodes(item);
  const Size target = std::max(kLeastNodes, total / (kRunsPerThread * n_threads));
  std::vector<Size> starts{0};
  for (Size item = 0, size = 0; item < count; ++item) {
    size += n_nodes(item);
    if (size < target && item + 1 < count) continue;
    starts.push_back(item + 1);
    size = 0;
  }
  const int useful_threads = int(std::min<Size>(n_threads, total / kLeastNodes));
  in_parallel(starts.size() - 1, useful_threads,
              [&](Size run) { task(starts[run], starts[run + 1]); });
}
