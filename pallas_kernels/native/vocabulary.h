// Sweeps over the logits of one place. A place is one task, so its results depend on no other.
#pragma once

#include <cmath>
#include <limits>
#include <numeric>

#include "simd.h"
#include "threefry.h"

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

constexpr float MOST_NOISE = 16;   // a Gumbel number that is made from 23 bits is less
constexpr float NEAR_TIE = 0.01f;  // far more than two libraries' logarithms differ by

// As `noise.uniform` makes it from the two words of a block.
INLINE float uniform(uint32_t first, uint32_t second) { return int32_t((first ^ second) >> 9) * 0x1p-23f; }

INLINE float gumbel(float uniform) {
  return -std::log(-std::log(std::max(uniform, std::numeric_limits<float>::min())));
}

// Ranks the logits plus their Gumbel noise, but only those that come near the first rank.
//
// Noise above g needs 1 - uniform < exp(-g), so few tokens need a logarithm, and a block of low logits needs no noise.
inline void rank_with_noise(const float* logits, int64_t vocab, const uint32_t* key, Ranking ranking) {
  for (int64_t start = 0; start < vocab; start += BLOCK) {
    int64_t count = std::min<int64_t>(BLOCK, vocab - start);
    bool takes_all = ranking.filled < ranking.k || count < BLOCK;
    float bar = takes_all ? 0 : ranking.logits[0] - NEAR_TIE;
    auto vector = [&](int v) { return load<Floats>(logits + start + v * LANES); };
    if (!takes_all) {
      Ints within_reach = {};
      UNROLL for (int v = 0; v < VECTORS; v++) within_reach |= ~(vector(v) <= bar - MOST_NOISE);
      if (!any(within_reach)) continue;
    }

    uint32_t ids[BLOCK], first[BLOCK], second[BLOCK];
    float uniforms[BLOCK];
    std::iota(ids, ids + BLOCK, uint32_t(start));
    threefry::encrypt(key, ids, BLOCK, first, second);
    for (int i = 0; i < BLOCK; i++) uniforms[i] = uniform(first[i], second[i]);
    auto offer = [&](int i) { ranking.offer(logits[start + i] + gumbel(uniforms[i]), ids[i]); };
    if (takes_all) {
      for (int i = 0; i < count; i++) offer(i);
      continue;
    }
    for (int v = 0; v < VECTORS; v++) {
      Floats chance = exponential(lesser(Floats{}, vector(v) - bar));
      Ints contends = ~(1 - load<Floats>(uniforms + v * LANES) > chance) & (vector(v) != -INFINITY);
      if (!any(contends)) continue;
      for (int lane = 0; lane < LANES; lane++)
        if (contends[lane]) offer(v * LANES + lane);
    }
  }
}

}  // namespace vocabulary
