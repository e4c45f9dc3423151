// y = x W^T for our own int8 and int4 weights, whose panels `matmul/quantized.py` describes.
//
// Each group of a token's inputs is rounded to 8 bits, with a scale of its own. A lane sums one output's group exactly,
// and only the groups are added as floats, in their order. So a token's result does not depend on the others.
#pragma once

#include "byte_products.h"
#include "matmul.h"

namespace bytes {

constexpr int STREAMS = 2;              // the panels of a task. Memory serves several streams faster than one
constexpr int WIDTH = STREAMS * PANEL;  // the outputs of a task
constexpr int TOGETHER = 4;             // tokens whose sums fill the other registers
constexpr int BLOCK = 128;              // tokens whose totals stay in the first cache
constexpr int AHEAD = 2048;             // bytes of each stream

struct Matrix {
  const uint32_t* words;
  const bfloat16* scales;
};

// The live tokens, rounded. They lie by block of tokens, then by group, then by token.
struct Inputs {
  const Group* rounded;
  int64_t tokens, groups;

  int64_t tokens_from(int64_t first) const { return std::min<int64_t>(BLOCK, tokens - first); }
};

template <int BITS>
INLINE void round_group(const float* x, Group& group) {
  int32_t bits = 0;  // magnitudes are ordered as their bits are, with NaN on top
  for (int i = 0; i < GROUP; i++) bits = std::max(bits, load<int32_t>(x + i) & 0x7fffffff);
  float peak = load<float>(&bits);
  float factor = 127 / std::max(peak, 1e-30f);
  int8_t levels[GROUP];
  int32_t sum = 0;
  for (int i = 0; i < GROUP; i++) {
    float shifted = x[i] * factor + 0x1.8p23f;  // leaves the nearest integer in the low bits
    levels[i] = load<uint32_t>(&shifted);
    sum += levels[i];
  }
  for (int i = 0; i < GROUP; i += 8) UNROLL for (int k = 0; k < 8; k++) {
      group.inputs[i + k] = levels[i + (BITS == 8 ? k : k % 4 * 2 + k / 4)];
    }
  group.scale = peak / 127;
  group.offset = -BIAS<BITS> * sum;
}

template <int BITS>
Inputs round_inputs(Threads team, const float* x, int64_t tokens, int64_t inputs) {
  static thread_local Scratch scratch;
  int64_t groups = parts(inputs, GROUP), whole_groups = inputs / GROUP;
  Group* rounded = scratch.get<Group>(tokens * groups);
  Inputs result{rounded, tokens, groups};
  constexpr int RUN = 8;  // tokens of a task, whose groups fill whole lines of the cache
  parallel(team, parts(tokens, RUN), [&](int64_t task) {
    int64_t first = task * RUN / BLOCK * BLOCK, stride = result.tokens_from(first);
    for (int64_t t = task * RUN; t < std::min(tokens, (task + 1) * RUN); t++) {
      Group* own = rounded + first * groups + (t - first);
      for (int64_t g = 0; g < whole_groups; g++) round_group<BITS>(x + t * inputs + g * GROUP, own[g * stride]);
      if (whole_groups < groups) {
        float padded[GROUP] = {};
        std::memcpy(padded, x + t * inputs + whole_groups * GROUP, inputs % GROUP * sizeof(float));
        round_group<BITS>(padded, own[whole_groups * stride]);
      }
    }
  });
  return result;
}

INLINE Floats widened_scales(const bfloat16* scales) {
  using Narrow = uint16_t __attribute__((vector_size(2 * LANES)));
  return (Floats)(__builtin_convertvector(load<Narrow>(scales), Words) << 16);
}

template <int N, int BITS>
INLINE void add_tokens(const Unpacked<BITS>& weights, const Floats (&scales)[COLUMNS], const Group* tokens,
                       float* totals) {
  Ints sums[N][COLUMNS];
  weights.multiply(tokens, sums);
  UNROLL for (int t = 0; t < N; t++) UNROLL for (int c = 0; c < COLUMNS; c++) {
    float* total = totals + t * WIDTH + c * LANES;
    Floats scale = scales[c] * tokens[t].scale;
    store(total, multiply_add(__builtin_convertvector(sums[t][c], Floats), scale, load<Floats>(total)));
  }
}

// Adds the products of two panels to the totals of `tokens` tokens. REST is what TOGETHER leaves of them.
template <int BITS, int REST>
void add_panels(const Matrix (&panels)[STREAMS], const Group* x, int64_t tokens, int64_t groups, float* totals) {
  constexpr int WORDS = PANEL * GROUP * BITS / 32;  // of a panel's group
  for (int64_t g = 0; g < groups; g++, x += tokens) {
    UNROLL for (const Matrix& panel : panels) {
      auto next = reinterpret_cast<uintptr_t>(panel.words + g * WORDS) + AHEAD;
      UNROLL for (int at = 0; at < 4 * WORDS; at += LINE) __builtin_prefetch(reinterpret_cast<void*>(next + at), 0, 2);
      __builtin_prefetch(panel.scales + (g + 16) * PANEL);
    }
    for (int output = 0; output < WIDTH; output += COLUMNS * LANES) {
      Unpacked<BITS> weights;
      Floats scales[COLUMNS];
      UNROLL for (int c = 0; c < COLUMNS; c++) {
        const Matrix& panel = panels[(output + c * LANES) / PANEL];
        int lane = (output + c * LANES) % PANEL;
        weights.unpack(c, panel.words + g * WORDS + lane);
        scales[c] = widened_scales(panel.scales + g * PANEL + lane);
      }
      int64_t t = 0;
      for (; t < tokens - REST; t += TOGETHER)
        add_tokens<TOGETHER>(weights, scales, x + t, totals + t * WIDTH + output);
      if constexpr (REST > 0) add_tokens<REST>(weights, scales, x + t, totals + t * WIDTH + output);
    }
  }
}

// A task takes a panel from each half of the matrix, so that a thread's next task goes on where this one ends.
template <int BITS>
void multiply(Threads team, const Inputs& x, const Matrix& matrix, float* y, int64_t outputs) {
  int64_t panel_count = parts(outputs, PANEL), share = parts(panel_count, STREAMS);
  parallel(team, share, [&](int64_t task) {
    Matrix panels[STREAMS];
    for (int s = 0; s < STREAMS; s++) {
      int64_t first_scale = std::min(s * share + task, panel_count - 1) * x.groups * PANEL;
      panels[s] = {matrix.words + first_scale * GROUP * BITS / 32, matrix.scales + first_scale};
    }
    for (int64_t first = 0; first < x.tokens; first += BLOCK) {
      int64_t tokens = x.tokens_from(first);
      alignas(LINE) float totals[BLOCK * WIDTH];
      std::fill_n(totals, tokens * WIDTH, 0.0f);
      with_constant<TOGETHER>(tokens % TOGETHER + 1, [&](auto n) {
        add_panels<BITS, n - 1>(panels, x.rounded + first * x.groups, tokens, x.groups, totals);
      });
      for (int s = 0; s < STREAMS; s++) {
        int64_t output = (s * share + task) * PANEL, count = outputs - output;
        for (int64_t t = 0; t < tokens && count > 0; t++) {
          float* to = y + (first + t) * outputs + output;
          const float* from = totals + t * WIDTH + s * PANEL;
          if (count >= PANEL)
            std::memcpy(to, from, PANEL * sizeof(float));  // of a constant size, which is one move
          else
            std::memcpy(to, from, count * sizeof(float));
        }
      }
    }
  });
}

}  // namespace bytes
