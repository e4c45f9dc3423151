// Rotates a token's heads, and rounds them to the cache's type.
#pragma once

#include "simd.h"

namespace heads {

// One token's angles. Channel j pairs with channel j + half, and those past both halves stay as they are.
struct Rotation {
  const float *cos, *sin;
  int64_t half;
};

template <class T>
INLINE T narrowed(float x) {
  if constexpr (std::is_same_v<T, float>) {
    return x;
  } else {
    float nearest = rounded<T>(x);
    return load<uint32_t>(&nearest) >> 16;
  }
}

// Writes `count` heads of `dim` channels, a `stride` apart.
template <class T>
void rotate(const float* __restrict x, int64_t count, int64_t dim, Rotation r, T* __restrict to, int64_t stride) {
  for (int64_t head = 0; head < count; head++, x += dim, to += stride) {
    for (int64_t j = 0; j < r.half; j++) to[j] = narrowed<T>(x[j] * r.cos[j] - x[j + r.half] * r.sin[j]);
    for (int64_t j = 0; j < r.half; j++) to[j + r.half] = narrowed<T>(x[j + r.half] * r.cos[j] + x[j] * r.sin[j]);
    for (int64_t j = 2 * r.half; j < dim; j++) to[j] = narrowed<T>(x[j]);
  }
}

}  // namespace heads
