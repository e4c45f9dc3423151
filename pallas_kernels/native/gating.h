// What lies between the two halves of a SwiGLU.
#pragma once

#include "threads.h"

namespace gating {

INLINE Floats silu(Floats x) {
  Floats small = exponential(lesser(x, -x));  // which cannot overflow
  return x * (x < 0 ? small : splat(1)) / (1 + small);
}

// values *= silu(gates)
inline void apply(Threads team, const float* gates, float* values, int64_t count) {
  constexpr int64_t RUN = 4096;
  parallel(team, parts(count, RUN), [&](int64_t task) {
    int64_t i = task * RUN, end = std::min(i + RUN, count);
    for (; i + LANES <= end; i += LANES) store(values + i, silu(load<Floats>(gates + i)) * load<Floats>(values + i));
    if (i == end) return;
    Floats last = silu(load<Floats>(Padded<float>(gates + i, end - i).numbers));
    for (int lane = 0; i + lane < end; lane++) values[i + lane] *= last[lane];
  });
}

}  // namespace gating
