// y = x W^T for weights of 8 or 4 bits, in the panels that `matmul.py` describes.
//
// A token's inputs become 16-bit integers with a scale of their own. Each lane then sums one output's group of weights
// exactly, and only the groups are added as floats, in their order.
#pragma once

#include <cmath>

#include "matmul.h"

namespace quantized {

constexpr int GROUP = 32, PANEL = 16;
constexpr int VECTORS = PANEL / LANES, TOKENS = LANES == 16 ? 8 : LANES == 8 ? 6 : 3;  // of a tile

// A word holds 32 / BITS weights of one output, so each of its halves holds FIELDS.
template <int BITS>
constexpr int FIELDS = 16 / BITS;

// `x` holds, for each group, each token's inputs.
template <int BITS, int N>
void tile(const uint32_t* words, const bfloat16* scales, const int16_t* x, int64_t groups, float (*y)[PANEL],
          Prefetcher& shared) {
  Prefetcher ahead = shared;
  for (int64_t g = 0; g < groups; g++, x += N * GROUP, scales += PANEL) {
    Ints acc[N][VECTORS] = {};
    __builtin_prefetch(scales + 16 * PANEL);
    UNROLL for (int word = 0; word < BITS; word++, words += PANEL) {
      ahead.step<1>();
      UNROLL for (int field = 0; field < FIELDS<BITS>; field++) {
        Shorts w[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) {
          w[v] = (Shorts)(load<Halves>(words + v * LANES) << (16 - BITS * (field + 1))) >> (16 - BITS);
        }
        UNROLL for (int t = 0; t < N; t++) {
          Shorts pair = (Shorts)in_register(splat(load<float>(x + t * GROUP + 2 * (word * FIELDS<BITS> + field))));
          UNROLL for (int v = 0; v < VECTORS; v++) acc[t][v] = multiply_add(w[v], pair, acc[t][v]);
        }
      }
    }
    UNROLL for (int v = 0; v < VECTORS; v++) {
      using Narrow = uint16_t __attribute__((vector_size(2 * LANES)));
      Floats scale = (Floats)(__builtin_convertvector(load<Narrow>(scales + v * LANES), Words) << 16);
      UNROLL for (int t = 0; t < N; t++) {
        float* total = y[t] + v * LANES;
        store(total, multiply_add(__builtin_convertvector(acc[t][v], Floats), scale, load<Floats>(total)));
      }
    }
  }
  shared = ahead;
}

// Rounds a token's inputs, and pairs them as the halves of a word pair the weights. Returns their scale.
template <int BITS>
float arrange(const float* x, int64_t inputs, int16_t* to, int64_t stride) {
  int32_t bits = 0;  // magnitudes are ordered as their bits are, with NaN on top
  for (int64_t i = 0; i < inputs; i++) bits = std::max(bits, load<int32_t>(x + i) & 0x7fffffff);
  float peak = std::max(load<float>(&bits), 1e-30f), factor = 32767 / peak;
  for (int64_t i = 0; i < inputs; i += GROUP, to += stride) {
    float group[GROUP] = {};
    int16_t numbers[GROUP];
    std::memcpy(group, x + i, (i + GROUP <= inputs ? GROUP : inputs - i) * sizeof(float));
    for (int j = 0; j < GROUP; j++) {
      float shifted = group[j] * factor + 0x1.8p23f;  // leaves the nearest integer in the low bits
      numbers[j] = load<uint32_t>(&shifted);
    }
    constexpr int F = FIELDS<BITS>;
    UNROLL for (int j = 0; j < GROUP; j += 2 * F) UNROLL for (int k = 0; k < 2 * F; k++) {
      to[j + k] = numbers[j + k / 2 + k % 2 * F];
    }
  }
  return peak / 32767;
}

template <int BITS>
void multiply(Threads team, const Product& p, const uint32_t* words, const bfloat16* scales) {
  static thread_local Scratch for_inputs, for_scales;
  Groups tokens(p.tokens, TOKENS);
  int64_t groups = parts(p.inputs, GROUP), size = groups * BITS * PANEL;
  int16_t* x = for_inputs.get<int16_t>(p.tokens * groups * GROUP);
  float* x_scales = for_scales.get<float>(p.tokens);
  parallel(team, tokens.count, [&](int64_t g) {
    for (int64_t t = 0, first = tokens.first(g), n = tokens.size(g); t < n; t++) {
      int16_t* to = x + (first * groups + t) * GROUP;
      x_scales[first + t] = arrange<BITS>(p.x + (first + t) * p.inputs, p.inputs, to, n * GROUP);
    }
  });
  parallel(team, parts(p.outputs, PANEL), [&](int64_t task) {
    const uint32_t* own = words + task * size;
    uintptr_t next = reinterpret_cast<uintptr_t>(own) + (tokens.count == 1 ? NEAR : 4 * size);
    Prefetcher ahead{next, static_cast<uintptr_t>(parts(LINE, tokens.count))};
    for (int64_t g = 0; g < tokens.count; g++) {
      alignas(LINE) float y[TOKENS][PANEL] = {};
      int64_t first = tokens.first(g), outputs = std::min<int64_t>(PANEL, p.outputs - task * PANEL);
      with_constant<TOKENS>(tokens.size(g), [&](auto n) {
        tile<BITS, n>(own, scales + task * groups * PANEL, x + first * groups * GROUP, groups, y, ahead);
      });
      for (int t = 0; t < tokens.size(g); t++)
        for (int o = 0; o < outputs; o++)
          p.y[(first + t) * p.outputs + task * PANEL + o] = y[t][o] * x_scales[first + t];
    }
  });
}

}  // namespace quantized
