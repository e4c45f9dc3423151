// y = x W^T for the weights of published quantised checkpoints, in the panels that `matmul/quantized.py` describes.
//
// A token's inputs become 16-bit integers with a scale of their own. Each lane then sums one output's group of weights
// exactly, and only the groups are added as floats, in their order. FP8's levels span too much for that: they and
// their inputs stay floats, and are added in the inputs' order.
#pragma once

#include <cmath>

#include "matmul.h"

namespace quantized {

constexpr int PANEL = 16, RUN = 16;  // a group is made of whole runs of inputs
constexpr int VECTORS = PANEL / LANES, TOKENS = LANES == 16 ? 8 : LANES == 8 ? 6 : 3;  // of a tile

enum Levels { INT8, INT4, FP4, FP8 };

template <Levels L>
constexpr int BITS = L == INT8 || L == FP8 ? 8 : 4;
template <Levels L>
constexpr int FIELDS = 16 / BITS<L>;  // the weights in each half of a word, which belongs to one output
template <Levels L>
using Input = std::conditional_t<L == FP8, float, int16_t>;
template <Levels L>
constexpr int BIAS = L == INT4 ? 8 : 0;  // is added to a level: an unsigned field is quicker to get at

struct Matrix {
  const uint32_t* words;
  const char* scales;
  const int8_t* zeros;  // may be null
  int64_t bits, scale_bytes, group, groups;

  Matrix from(int64_t panel) const {
    int64_t first = panel * groups * PANEL;
    Matrix rest = *this;
    rest.words += first * group * bits / 32, rest.scales += first * scale_bytes, rest.zeros += zeros ? first : 0;
    return rest;
  }

  INLINE Floats scale(int64_t index) const {
    using Narrow = uint16_t __attribute__((vector_size(2 * LANES)));
    if (scale_bytes == 4) return load<Floats>(scales + 4 * index);
    return (Floats)(__builtin_convertvector(load<Narrow>(scales + 2 * index), Words) << 16);
  }

  INLINE Ints zero(int64_t index) const {
    using Narrow = int8_t __attribute__((vector_size(LANES)));
    return __builtin_convertvector(load<Narrow>(zeros + index), Ints);
  }
};

// The level in this field of each half of a word. For FP8, in this byte of each word.
template <Levels L>
INLINE auto levels(const uint32_t* words, int field) {
  auto clamp = [](Shorts x, int16_t most) { return lesser(greater(x, Shorts{} - most), Shorts{} + most); };
  Shorts own = (Shorts)(load<Halves>(words) << (16 - BITS<L> * (field % FIELDS<L> + 1))) >> (16 - BITS<L>);
  if constexpr (L == INT8) {
    return own;
  } else if constexpr (L == INT4) {
    return (Shorts)((load<Halves>(words) ^ 0x8888) >> 4 * field & 15);
  } else if constexpr (L == FP4) {
    return 4 * own - clamp(own, 4) - 2 * clamp(own, 6);
  } else {  // read as a normal number, and then corrected if it is not, so that no float is ever subnormal
    Words top = load<Words>(words) << (24 - 8 * field);
    Floats normal = (Floats)((top >> 4 & 0x07f00000) + (120 << 23));
    return (Floats)((Words)lesser(normal, multiply_add(normal, splat(2), splat(-0x1p-6f))) | (top & 0x80000000));
  }
}

// `x` holds, for each run, each token's inputs, and `sums` for each group each token's sum of them.
template <Levels L, int N>
void tile(Matrix m, const Input<L>* x, const int32_t* sums, float (*y)[PANEL], Prefetcher& shared) {
  using Sum = std::conditional_t<L == FP8, Floats, Ints>;
  constexpr int STEPS = L == FP8 ? 4 : FIELDS<L>;  // of a word, each of which takes four bytes of inputs
  // A few tokens would wait for each product in turn. Integers can be summed apart, with no change to the result.
  constexpr int CHAINS = L != FP8 && N * VECTORS <= 2 ? 2 : 1;
  Prefetcher ahead = shared;
  for (int64_t g = 0; g < m.groups; g++, sums += N) {
    Sum acc[N][VECTORS][CHAINS] = {};
    __builtin_prefetch(m.scales + (g + 16) * PANEL * m.scale_bytes);
    for (const Input<L>* end = x + N * m.group; x < end; x += N * RUN) {
      UNROLL for (int word = 0; word < RUN * BITS<L> / 32; word++, m.words += PANEL) {
        ahead.step<1>();
        UNROLL for (int step = 0; step < STEPS; step++) {
          decltype(levels<L>(m.words, 0)) w[VECTORS];
          UNROLL for (int v = 0; v < VECTORS; v++) w[v] = levels<L>(m.words + v * LANES, step);
          UNROLL for (int t = 0; t < N; t++) {
            Floats inputs = in_register(splat(load<float>((const float*)(x + t * RUN) + word * STEPS + step)));
            UNROLL for (int v = 0; v < VECTORS; v++) {
              Sum& own = acc[t][v][step % CHAINS];
              own = multiply_add(w[v], (std::decay_t<decltype(w[v])>)inputs, own);
            }
          }
        }
      }
    }
    UNROLL for (int v = 0; v < VECTORS; v++) {
      int64_t index = g * PANEL + v * LANES;
      if constexpr (L != FP8) {
        UNROLL for (int t = 0; t < N; t++) {
          if (CHAINS > 1) acc[t][v][0] += acc[t][v][CHAINS - 1];
          acc[t][v][0] -= BIAS<L> * sums[t];
        }
        if (m.zeros) {
          Ints zero = m.zero(index);
          UNROLL for (int t = 0; t < N; t++) acc[t][v][0] -= zero * sums[t];
        }
      }
      Floats scale = m.scale(index);
      UNROLL for (int t = 0; t < N; t++) {
        float* total = y[t] + v * LANES;
        store(total, multiply_add(__builtin_convertvector(acc[t][v][0], Floats), scale, load<Floats>(total)));
      }
    }
  }
  shared = ahead;
}

// Rounds the inputs of one of N tokens, and pairs them as the halves of a word pair the weights. Returns their scale.
template <Levels L>
float arrange(const Matrix& m, const float* x, int64_t inputs, Input<L>* to, int32_t* sums, int64_t n) {
  int32_t bits = 0;  // magnitudes are ordered as their bits are, with NaN on top
  for (int64_t i = 0; i < inputs; i++) bits = std::max(bits, load<int32_t>(x + i) & 0x7fffffff);
  float peak = std::max(load<float>(&bits), 1e-30f), factor = 32767 / peak;
  for (int64_t g = 0, i = 0; g < m.groups; g++) {
    int32_t sum = 0;
    for (; i < (g + 1) * m.group; i += RUN, to += n * RUN) {
      float run[RUN] = {};
      if (i + RUN <= inputs)
        std::memcpy(run, x + i, sizeof run);
      else if (i < inputs)
        std::memcpy(run, x + i, (inputs - i) * sizeof(float));
      if constexpr (L == FP8) {
        std::memcpy(to, run, sizeof run);
      } else {
        int16_t numbers[RUN];
        for (int j = 0; j < RUN; j++) {
          float shifted = run[j] * factor + 0x1.8p23f;  // leaves the nearest integer in the low bits
          sum += numbers[j] = load<uint32_t>(&shifted);
        }
        constexpr int F = FIELDS<L>;
        UNROLL for (int j = 0; j < RUN; j += 2 * F) UNROLL for (int k = 0; k < 2 * F; k++) {
          to[j + k] = numbers[j + k / 2 + k % 2 * F];
        }
      }
    }
    sums[g * n] = sum;
  }
  return L == FP8 ? 1 : peak / 32767;
}

template <Levels L>
void multiply(Threads team, const Product& p, const Matrix& m) {
  static thread_local Scratch for_inputs, for_sums, for_scales;
  Groups tokens(p.tokens, TOKENS);
  int64_t width = m.groups * m.group, bytes = width * PANEL * BITS<L> / 8;
  auto* x = for_inputs.get<Input<L>>(p.tokens * width);
  int32_t* sums = for_sums.get<int32_t>(p.tokens * m.groups);
  float* x_scales = for_scales.get<float>(p.tokens);
  parallel(team, tokens.count, [&](int64_t g) {
    for (int64_t t = 0, first = tokens.first(g), n = tokens.size(g); t < n; t++)
      x_scales[first + t] = arrange<L>(m, p.x + (first + t) * p.inputs, p.inputs, x + first * width + t * RUN,
                                       sums + first * m.groups + t, n);
  });
  parallel(team, parts(p.outputs, PANEL), [&](int64_t task) {
    Matrix own = m.from(task);
    uintptr_t next = reinterpret_cast<uintptr_t>(own.words) + (tokens.count == 1 ? NEAR : bytes);
    Prefetcher ahead{next, static_cast<uintptr_t>(parts(LINE, tokens.count))};
    for (int64_t g = 0; g < tokens.count; g++) {
      alignas(LINE) float y[TOKENS][PANEL] = {};
      int64_t first = tokens.first(g), outputs = std::min<int64_t>(PANEL, p.outputs - task * PANEL);
      with_constant<TOKENS>(tokens.size(g),
                            [&](auto n) { tile<L, n>(own, x + first * width, sums + first * m.groups, y, ahead); });
      for (int t = 0; t < tokens.size(g); t++)
        for (int o = 0; o < outputs; o++)
          p.y[(first + t) * p.outputs + task * PANEL + o] = y[t][o] * x_scales[first + t];
    }
  });
}

}  // namespace quantized
