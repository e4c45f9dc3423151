// Sweeps over the logits of one place. A place is one task, so its results depend on no other.
#pragma once

#include <cmath>

#include "simd.h"

namespace vocabulary {

constexpr int VECTORS = 4;  // that are taken at once, so that a sum or a comparison does not wait for the one before
constexpr int BLOCK = VECTORS * LANES;

INLINE bool any(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)mask);
#else
  return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

// NaN ranks above every number, as in an argmax, so that it is never lost.
INLINE bool outranks(float a, float b) { return b == b && !(a <= b); }

// The k highest logits so far, in order. Ids are offered in rising order, so a tie goes to the lower.
struct Ranking {
  float* logits;
  int32_t* ids;
  int64_t k;
  int64_t filled = 0;

  void offer(float logit, int32_t id) {
    if (filled == k && !outranks(logit, logits[k - 1])) return;
    if (filled < k) filled++;
    int64_t rank = filled - 1;
    for (; rank > 0 && outranks(logit, logits[rank - 1]); rank--) {
      logits[rank] = logits[rank - 1];
      ids[rank] = ids[rank - 1];
    }
    logits[rank] = logit;
    ids[rank] = id;
  }
};

// Few blocks hold a logit that beats the last of the ranking, and only those are read one number at a time.
inline void rank(const float* logits, int64_t vocab, Ranking ranking) {
  int64_t id = 0;
  for (; id < ranking.k; id++) ranking.offer(logits[id], id);
  for (; id + BLOCK <= vocab; id += BLOCK) {
    Floats last = splat(ranking.logits[ranking.k - 1]);
    auto beats = [&](int v) { return ~(load<Floats>(logits + id + v * LANES) <= last); };
    Ints found = {};
    UNROLL for (int v = 0; v < VECTORS; v++) found |= beats(v);
    if (!any(found)) continue;
    for (int v = 0; v < VECTORS; v++) {
      if (!any(beats(v))) continue;
      for (int64_t i = id + v * LANES; i < id + (v + 1) * LANES; i++) ranking.offer(logits[i], i);
    }
  }
  for (; id < vocab; id++) ranking.offer(logits[id], id);
}

// The log-sum-exp of logits whose highest is `peak`.
inline float log_total(const float* logits, int64_t vocab, float peak) {
  if (!std::isfinite(peak)) return peak;
  Floats totals[VECTORS] = {};
  auto add = [&](const float* block) {
    UNROLL for (int v = 0; v < VECTORS; v++) totals[v] += exponential(load<Floats>(block + v * LANES) - peak);
  };
  int64_t id = 0;
  for (; id + BLOCK <= vocab; id += BLOCK) add(logits + id);
  float rest[BLOCK];
  std::fill_n(rest, BLOCK, -INFINITY);
  std::copy(logits + id, logits + vocab, rest);
  add(rest);
  return peak + std::log(sum((totals[0] + totals[1]) + (totals[2] + totals[3])));
}

}  // namespace vocabulary
