// y = x W^T for float32 or bfloat16 weights, in the checkpoint's own layout.
//
// The inputs are cut into blocks. Within a block, an output is one vector of partial sums, whose lanes are then added
// to its total. That order is the same in every size of tile, so a token's result does not depend on the others.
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
// The tiles of a task. One block of their weights stays in the second cache for all of the tokens.
constexpr int PANEL = 16;
// The most inputs of a block. A group of tokens' inputs stay in the first cache for all of the panel.
constexpr int BLOCK = LANES == 16 ? 1024 : 512;
// Memory is fastest when each row is read from end to end. That pays for so few tokens, if all their inputs fit these
// bytes of the first cache.
constexpr int FEW_TOKENS = 4, FEW_BYTES = 32 << 10;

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

// For a tile of N tokens, the total of row r and token t is at r * N + t.
struct TileTotals {
  float numbers[(ROWS * TOKENS + 3) / 4 * 4];
};

// Adds one block to the totals. `x` holds, for each step, each token's STEP inputs.
template <int N, class T>
__attribute__((noinline)) void tile(const T* const* rows, const Input<T>* x, int64_t steps, TileTotals& totals,
                                    const Prefetcher& start) {
  // Field by field, since one wide load would wait for the caller's narrow stores.
  Prefetcher ahead{start.at, start.stride, start.gap};
  Floats acc[ROWS * N + 3] = {};  // they are summed in fours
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
        UNROLL for (int r = 0; r < ROWS; r++) acc[r * N + t] = in_register(multiply_add(w[r], a, acc[r * N + t]));
      }
    }
  }
  UNROLL for (int j = 0; j < ROWS * N; j += 4)
      store(totals.numbers + j, load<Four>(totals.numbers + j) + sums(acc[j], acc[j + 1], acc[j + 2], acc[j + 3]));
}

// The work of one task. Memory serves several streams faster than one, so the matrix is cut into ROWS shares, and a
// tile takes a row from each. The panel has the tiles from `top` on.
template <class T>
struct Panel {
  const Product& p;
  const T* weights;
  const Input<T>* x;  // by group of tokens, then as `tile` takes them
  Groups groups;      // of tokens
  int64_t block;      // the inputs of each block but the last
  int64_t share, top;
  TileTotals* totals;  // by group, then by tile

  void run() {
    std::fill_n(totals, groups.count * PANEL, TileTotals{});
    bool are_few = p.tokens <= FEW_TOKENS && p.tokens * p.inputs * sizeof(Input<T>) <= FEW_BYTES;
    if (are_few || p.tokens == 1)
      with_constant<FEW_TOKENS>(p.tokens, [&](auto n) { add_whole_rows<n>(); });
    else
      for (int64_t first = 0; first < whole(); first += block) add_block(first);
    if (whole() < p.inputs) add_last_step();
    for (int64_t group = 0; group < groups.count; group++)
      with_constant<TOKENS>(groups.size(group), [&](auto n) { write<n>(group); });
  }

 private:
  // The inputs that fill whole steps.
  int64_t whole() const { return p.inputs / STEP * STEP; }

  int64_t steps_from(int64_t first) const { return std::min(block, whole() - first) / STEP; }

  const Input<T>* inputs_of(int64_t group, int64_t first) const {
    return x + groups.first(group) * parts(p.inputs, STEP) * STEP + first * groups.size(group);
  }

  // Past the matrix's end, the last row stands in.
  INLINE void find_rows(int index, int64_t first, const T* (&rows)[ROWS]) const {
    UNROLL for (int r = 0; r < ROWS; r++) rows[r] =
        weights + std::min(r * share + top + index, p.outputs - 1) * p.inputs + first;
  }

  // Starts at this input of a tile, which may be one of the next panel's.
  INLINE Prefetcher prefetcher(int64_t index, int64_t first, int64_t bytes_a_step) const {
    uintptr_t at = reinterpret_cast<uintptr_t>(weights) + ((top + index) * p.inputs + first) * sizeof(T);
    return {at, static_cast<uintptr_t>(bytes_a_step), share * p.inputs * sizeof(T)};
  }

  template <int N>
  void add_whole_rows() {
    for (int index = 0; index < PANEL; index++)
      for (int64_t first = 0; first < whole(); first += block) {
        const T* rows[ROWS];
        find_rows(index, first, rows);
        Prefetcher ahead = prefetcher(index, first + NEAR / sizeof(T), STEP * sizeof(T));
        tile<N>(rows, x + first * N, steps_from(first), totals[index], ahead);
      }
  }

  // One group reads its weights once, and so prefetches one tile ahead. Several groups prefetch the next block, each
  // call of `tile` a slice of it.
  void add_block(int64_t first) {
    int64_t steps = steps_from(first), pace = parts(STEP * sizeof(T), groups.count);
    bool is_last = first + block >= whole();
    Prefetcher next_block = is_last ? prefetcher(PANEL, 0, pace) : prefetcher(0, first + block, pace);
    int64_t slice = 0;
    auto ahead_of = [&](int index) __attribute__((always_inline)) {
      if (groups.count == 1) return index + 1 < PANEL ? prefetcher(index + 1, first, pace) : next_block;
      Prefetcher ahead{next_block.at + slice * steps * pace, next_block.stride, next_block.gap};
      if (++slice == groups.count) {
        slice = 0;
        next_block.at += p.inputs * sizeof(T);
      }
      return ahead;
    };
    for (int64_t group = 0; group < groups.count; group++)
      with_constant<TOKENS>(groups.size(group), [&](auto n) {
        const Input<T>* inputs = inputs_of(group, first);
        for (int index = 0; index < PANEL; index++) {
          const T* rows[ROWS];
          find_rows(index, first, rows);
          tile<n>(rows, inputs, steps, totals[group * PANEL + index], ahead_of(index));
        }
      });
  }

  void add_last_step() {
    for (int index = 0; index < PANEL; index++) {
      const T* rows[ROWS];
      find_rows(index, whole(), rows);
      Padded<T> ends[ROWS];
      for (int r = 0; r < ROWS; r++) {
        ends[r] = Padded<T>(rows[r], p.inputs - whole());
        rows[r] = ends[r].numbers;
      }
      for (int64_t group = 0; group < groups.count; group++)
        with_constant<TOKENS>(groups.size(group), [&](auto n) {
          tile<n>(rows, inputs_of(group, whole()), 1, totals[group * PANEL + index], prefetcher(index, 0, 0));
        });
    }
  }

  template <int N>
  void write(int64_t group) const {
    const TileTotals* tiles = totals + group * PANEL;
    float* y = p.y + groups.first(group) * p.outputs;
    for (int r = 0; r < ROWS; r++) {
      int64_t first = r * share + top, count = p.outputs - first;
      for (int t = 0; t < N && count > 0; t++) {
        float line[PANEL];
        UNROLL for (int index = 0; index < PANEL; index++) line[index] = tiles[index].numbers[r * N + t];
        if (count >= PANEL)
          std::memcpy(y + t * p.outputs + first, line, sizeof line);
        else
          std::copy_n(line, count, y + t * p.outputs + first);
      }
    }
  }
};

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
  int64_t block = parts(steps, parts(p.inputs, BLOCK)) * STEP;  // as even as can be
  int64_t panels = parts(p.outputs, ROWS * PANEL);
  parallel(team, panels, [&](int64_t task) {
    static thread_local Scratch for_totals;
    TileTotals* totals = for_totals.get<TileTotals>(groups.count * PANEL);
    Panel<T>{p, weights, x, groups, block, panels * PANEL, task * PANEL, totals}.run();
  });
}

}  // namespace dense
