// All that the products need of XLA: a pool, here of one thread.
#pragma once

#include <cstdint>
#include <functional>

namespace xla::ffi {

struct ThreadPool {
  int64_t num_threads() const { return 1; }
  void Schedule(const std::function<void()>& task) { task(); }
};

}  // namespace xla::ffi
