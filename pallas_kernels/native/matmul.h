// y = x W^T for float32 or bfloat16 weights, in the checkpoint's own layout.
//
// An output is one vector of partial sums, added to along the inputs and summed at the end. That order is the same in
// every size of tile, so a token's result does not depend on the others.
#pragma once

#include "simd.h"
#include "threads.h"

struct Product {
  const float* x;
  float* y;
  int64_t tokens, outputs, inputs;

  int64_t size() const { return tokens * outputs * inputs; }
};

constexpr int FIRST_CACHE = 3, SECOND_CACHE = 2;  // as the compiler numbers a prefetch's destination

// Brings weights from memory while others are multiplied, at an even pace, in streams that are a `gap` apart.
struct Prefetcher {
  uintptr_t at, stride, gap = LINE;

  template <int COUNT, int LOCALITY = SECOND_CACHE>
  INLINE void step() {
    UNROLL for (int i = 0; i < COUNT; i++) __builtin_prefetch(reinterpret_cast<void*>(at + i * gap), 0, LOCALITY);
    at += stride;
  }

  // Asks for each line once, however slow the pace. On Intel's cores a repeat holds a buffer that loads need.
  template <int COUNT, int LOCALITY = SECOND_CACHE>
  INLINE void step_once() {
    at % LINE < stride ? step<COUNT, LOCALITY>() : step<0>();
  }
};

constexpr int NEAR = 2048;  // how many bytes ahead to prefetch what is read only once

// Cuts tokens into groups of at most `most`, as even as can be.
struct Groups {
  int64_t tokens, count;
  Groups(int64_t tokens, int64_t most) : tokens(tokens), count(parts(tokens, most)) {}
  int64_t first(int64_t group) const { return group * tokens / count; }
  int size(int64_t group) const { return first(group + 1) - first(group); }
};

namespace dense {

// A tile fills the registers. With eight tokens, a draft or a batch of the usual sizes needs fewest tiles.
#if defined(__AVX512BF16__)
constexpr int ROWS = 3, TOKENS = 8;
#else
constexpr int ROWS = REGISTERS / 8, TOKENS = 6;
#endif
constexpr int PANEL = 8;  // the tiles of a task, which stay in the second cache for all of the tokens
// The inputs of a group of tokens that stay in the first cache for all of the panel.
template <class X>
constexpr int BLOCK = sizeof(X) == 2 ? 2048 : 768;

// What the inputs are held as: floats, unless the processor multiplies bfloat16.
#if defined(__AVX512BF16__)
template <class T>
using Input = T;
constexpr int DESTINATION = FIRST_CACHE;  // a tenth faster on Zen 5
INLINE Floats multiply_add(Halves a, Halves b, Floats c) { return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b); }
#else
template <class T>
using Input = float;
constexpr int DESTINATION = SECOND_CACHE;
#endif
using ::multiply_add;

// `x` holds, for each step, each token's STEP inputs.
template <int N, class T>
__attribute__((noinline)) void tile(const T* const* rows, const Input<T>* x, int64_t steps, Floats (&partial)[ROWS][N],
                                    Prefetcher& shared) {
  Prefetcher ahead = shared;
  Floats acc[ROWS][N];
  UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int t = 0; t < N; t++) acc[r][t] = partial[r][t];
  for (int64_t i = 0; i < steps * STEP; i += STEP, x += N * STEP) {
    ahead.step_once<ROWS, DESTINATION>();
    constexpr bool WIDENED = std::is_same_v<Input<T>, float>;
    UNROLL for (int half = 0; half < 1 + WIDENED; half++) {
      auto vector = [half](auto* from) {
        if constexpr (WIDENED)
          return widen(from, half);
        else
          return load<Halves>(from);
      };
      decltype(vector(x)) w[ROWS];
      UNROLL for (int r = 0; r < ROWS; r++) w[r] = in_register(vector(rows[r] + i));
      UNROLL for (int t = 0; t < N; t++) {
        auto a = in_register(vector(x + t * STEP));
        UNROLL for (int r = 0; r < ROWS; r++) acc[r][t] = in_register(multiply_add(w[r], a, acc[r][t]));
      }
    }
  }
  UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int t = 0; t < N; t++) partial[r][t] = acc[r][t];
  shared = ahead;
}

// Memory serves several streams faster than one, so a tile takes a row from each of ROWS shares of the matrix.
// This gives, for N tokens, the outputs from `top` on in each share.
template <int N, class T>
void panel(const Product& p, const T* weights, int64_t top, const Input<T>* x, float* y, Prefetcher& ahead) {
  Floats partial[PANEL][ROWS][N] = {};
  int64_t share = parts(p.outputs, ROWS), whole = p.inputs / STEP * STEP,
          block = N == p.tokens ? whole : BLOCK<Input<T>>;
  for (int64_t i = 0, size; i < p.inputs; i += size) {
    size = i < whole ? std::min(block, whole - i) : STEP;
    for (int r = 0; r < PANEL && top + r < share; r++) {
      const T* rows[ROWS];
      for (int k = 0; k < ROWS; k++) rows[k] = weights + std::min(k * share + top + r, p.outputs - 1) * p.inputs + i;
      if (i < whole) {
        tile<N>(rows, x + i * N, size / STEP, partial[r], ahead);
        continue;
      }
      Padded<T> ends[ROWS];
      for (int k = 0; k < ROWS; k++) rows[k] = (ends[k] = Padded<T>(rows[k], p.inputs - i)).numbers;
      tile<N>(rows, x + i * N, 1, partial[r], ahead);
    }
  }
  for (int k = 0; k < ROWS; k++)
    for (int t = 0; t < N; t++) {
      float out[PANEL];
      for (int r = 0; r < PANEL; r += 4)
        store(out + r, sums(partial[r][k][t], partial[r + 1][k][t], partial[r + 2][k][t], partial[r + 3][k][t]));
      int64_t first = k * share + top, count = std::min<int64_t>({PANEL, share - top, p.outputs - first});
      for (int r = 0; r < count; r++) y[t * p.outputs + first + r] = out[r];
    }
}

// Rounds a token's inputs to the weights' type, and puts them in the order in which `widen` gives the weights.
template <class T, class X>
void arrange(const float* x, int64_t inputs, X* __restrict to, int64_t stride) {
  auto step = [&](const float* from) {
    float numbers[STEP];
    for (int j = 0; j < STEP; j++) numbers[j] = rounded<T>(from[j]);
    if constexpr (std::is_same_v<X, bfloat16>) {
      for (int j = 0; j < STEP; j++) to[j] = load<uint32_t>(numbers + j) >> 16;
    } else {
      UNROLL for (int j = 0; j < LANES; j++) to[widened_place<T>(2 * j)] = numbers[2 * j];
      UNROLL for (int j = 0; j < LANES; j++) to[widened_place<T>(2 * j + 1)] = numbers[2 * j + 1];
    }
    to += stride;
  };
  for (int64_t i = 0; i + STEP <= inputs; i += STEP) step(x + i);
  if (inputs % STEP) step(Padded<float>(x + inputs / STEP * STEP, inputs % STEP).numbers);
}

template <class T>
void multiply(Threads team, const Product& p, const T* weights) {
  static thread_local Scratch scratch;
  Groups groups(p.tokens, TOKENS);
  int64_t steps = parts(p.inputs, STEP);
  auto* x = scratch.get<Input<T>>(p.tokens * steps * STEP);
  parallel(team, groups.count, [&](int64_t g) {
    for (int64_t t = 0, first = groups.first(g), size = groups.size(g); t < size; t++)
      arrange<T>(p.x + (first + t) * p.inputs, p.inputs, x + (first * steps + t) * STEP, size * STEP);
  });
  uintptr_t share = parts(p.outputs, ROWS), row = p.inputs * sizeof(T), pace = parts(STEP * sizeof(T), groups.count);
  parallel(team, parts(share, PANEL), [&](int64_t task) {
    uintptr_t own = reinterpret_cast<uintptr_t>(weights) + task * PANEL * row;
    Prefetcher ahead{own + (groups.count == 1 ? NEAR : PANEL * row), pace, share * row};
    for (int64_t g = 0; g < groups.count; g++)
      with_constant<TOKENS>(groups.size(g), [&](auto n) {
        panel<n>(p, weights, task * PANEL, x + groups.first(g) * steps * STEP, p.y + groups.first(g) * p.outputs,
                 ahead);
      });
  });
}

}  // namespace dense
