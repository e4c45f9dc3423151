// Tree attention. A line, which is one head of one query, lists its keys by position: the cached ones, then those of
// the block that it sees. Every sum follows that list, so it does not matter which keys are cached already.
#pragma once

#include <cmath>

#include "matmul.h"

namespace attention {

constexpr int LINES = 16;                          // of a task, which share one read of the cache
constexpr int TILE = 64;                           // slots that stay in the first cache for all of those lines
constexpr int TOGETHER = REGISTERS / 8, SPAN = 2;  // the lines, and the steps of a value, that fill the registers

template <class T>
struct Problem {
  const float* queries;                  // [tokens, heads, dim]
  const T *block_keys, *block_values;    // [blocks, kv_heads, block, dim]: one for each row, or one for all
  const bool* mask;                      // [blocks, width, block]
  const T *keys, *values;                // [pages, kv_heads, page, dim]
  const int32_t *first, *end, *offsets;  // [blocks, width], [rows], [rows + 1]
  const int32_t* table;                  // [rows, columns]
  float *output, *log_sum;
  int64_t tokens, rows, blocks, width, block, heads, kv_heads, pages, page, dim, columns, first_page;
  float scale;
};

struct Line {
  float *query, *total, *scores;  // the scores are by slot, and those of the block follow
  const bool* sees;
  int64_t first, place;
};

// Scores `count` consecutive keys for N lines, from index `at` on.
template <int N, class T>
void score(const Line* lines, const T* keys, int64_t at, int64_t count, int64_t dim, Prefetcher& shared) {
  Prefetcher ahead = shared;
  const float* queries[N];
  UNROLL for (int l = 0; l < N; l++) queries[l] = lines[l].query;
  for (int64_t j = 0; j < count; j += 4) {
    Floats acc[N][4] = {};
    auto add = [&](int k, const T* key, int64_t i) __attribute__((always_inline)) {
      UNROLL for (int half = 0; half < 2; half++) {
        Floats wide = widen(key, half);
        UNROLL for (int l = 0; l < N; l++) acc[l][k] = multiply_add(wide, widen(queries[l] + i, half), acc[l][k]);
      }
    };
    const T* key[4];
    UNROLL for (int k = 0; k < 4; k++) key[k] = keys + std::min(j + k, count - 1) * dim;
    int64_t i = 0;
    for (; i + STEP <= dim; i += STEP) {
      ahead.step<(4 * STEP * sizeof(T) + LINE - 1) / LINE>();
      UNROLL for (int k = 0; k < 4; k++) add(k, key[k] + i, i);
    }
    if (i < dim) UNROLL for (int k = 0; k < 4; k++) add(k, Padded<T>(key[k] + i, dim - i).numbers, i);
    UNROLL for (int l = 0; l < N; l++)
        store(lines[l].scores + at + j, sums(acc[l][0], acc[l][1], acc[l][2], acc[l][3]));
  }
  shared = ahead;
}

// Adds `count` consecutive values to the totals of N lines, with their weights from index `at` on.
template <int N, class T>
void mix(const Line* lines, const T* values, int64_t at, int64_t count, int64_t dim, Prefetcher& shared) {
  int64_t steps = dim / STEP;
  auto total = [&](int l) { return reinterpret_cast<Floats*>(lines[l].total); };
  const float* weights[N];
  UNROLL for (int l = 0; l < N; l++) weights[l] = lines[l].scores + at;
  for (int64_t first = 0; first < steps; first += SPAN)
    with_constant<SPAN>(steps - first, [&](auto constant) {
      constexpr int n = decltype(constant)::value;
      Prefetcher ahead = shared;
      Floats acc[N][2 * n];
      UNROLL for (int l = 0; l < N; l++) UNROLL for (int k = 0; k < 2 * n; k++) acc[l][k] = total(l)[2 * first + k];
      for (int64_t j = 0; j < count; j++) {
        ahead.step<(n * STEP * sizeof(T) + LINE - 1) / LINE>();
        UNROLL for (int k = 0; k < 2 * n; k++) {
          Floats wide = widen(values + j * dim + (first + k / 2) * STEP, k % 2);
          UNROLL for (int l = 0; l < N; l++) acc[l][k] = multiply_add(wide, splat(weights[l][j]), acc[l][k]);
        }
      }
      UNROLL for (int l = 0; l < N; l++) UNROLL for (int k = 0; k < 2 * n; k++) total(l)[2 * first + k] = acc[l][k];
      shared = ahead;
    });
  for (int64_t j = 0; dim % STEP && j < count; j++) {
    Padded<T> end(values + j * dim + steps * STEP, dim % STEP);
    for (int l = 0; l < N; l++)
      for (int k : {0, 1})
        total(l)[2 * steps + k] = multiply_add(widen(end.numbers, k), splat(weights[l][j]), total(l)[2 * steps + k]);
  }
}

// Turns scores into weights. Gives their sum, and the log-sum-exp.
inline std::pair<float, float> softmax(float* scores, int64_t count, float scale) {
  Floats peaks = splat(-INFINITY), total = {};
  for (int64_t j = 0; j < count; j++) scores[j] *= scale;
  store(scores + count, peaks);
  for (int64_t j = 0; j < count; j += LANES) {
    Floats x = load<Floats>(scores + j);
    Ints higher = x > peaks;
    peaks = (Floats)(((Ints)x & higher) | ((Ints)peaks & ~higher));
  }
  float peak = -INFINITY;
  for (int k = 0; k < LANES; k++) peak = std::max<float>(peak, peaks[k]);
  for (int64_t j = 0; j < count; j += LANES) {
    Floats weights = exponential(load<Floats>(scores + j) - peak);
    store(scores + j, weights);
    total += weights;
  }
  return {sum(total), peak + std::log(sum(total))};
}

// The first place from `from` on that has this value, or else `end`.
inline int64_t find(const bool* flags, int64_t from, int64_t end, bool value) {
  auto* found = static_cast<const bool*>(std::memchr(flags + from, value, end - from));
  return found ? found - flags : end;
}

// Some lines of one row that share a KV head.
template <class T>
void attend_lines(const Problem<T>& p, int64_t row, int64_t head, int64_t begin, int lines) {
  static thread_local Scratch scratch;
  int64_t group = p.heads / p.kv_heads, dim = p.dim, padded = parts(dim, STEP) * STEP;
  int64_t end = std::clamp<int64_t>(p.end[row], 0, p.columns * p.page), lowest = end;
  bool shared = p.blocks < p.rows;
  int64_t room = 2 * padded + parts(end + p.block + LANES, LANES) * LANES;
  float* memory = scratch.get<float>(lines * room);
  Line all[LINES];
  for (int l = 0; l < lines; l++) {
    int64_t token = (begin + l) / group, node = (shared ? p.offsets[row] : row * p.width) + token;
    float* own = memory + l * room;
    all[l] = {own,
              own + padded,
              own + 2 * padded,
              p.mask + node * p.block,
              std::clamp<int64_t>(p.first[node], 0, end),
              (p.offsets[row] + token) * p.heads + head * group + (begin + l) % group};
    dense::arrange<T>(p.queries + all[l].place * dim, dim, all[l].query, STEP);
    std::fill_n(all[l].total, padded, 0.0f);
    lowest = std::min(lowest, all[l].first);
  }

  // Calls visit(N, lines, entries, index of the first score, count, prefetcher) over the lists of N lines at a time.
  auto walk = [&](const T* cache, const T* block, int64_t bytes_a_step, auto visit) {
    auto at = [&](int64_t slot) {
      int64_t page = std::clamp<int64_t>(p.first_page + p.table[row * p.columns + slot / p.page], 0, p.pages - 1);
      return cache + ((page * p.kv_heads + head) * p.page + slot % p.page) * dim;
    };
    block += ((shared ? 0 : row) * p.kv_heads + head) * p.block * dim;
    for (int64_t top = lowest, to; top < end; top = to) {
      to = std::min({top + TILE, (top / p.page + 1) * p.page, end});
      Prefetcher ahead{reinterpret_cast<uintptr_t>(at(to < end ? to : top)),
                       static_cast<uintptr_t>(to < end ? parts(bytes_a_step, parts(lines, TOGETHER)) : 0)};
      for (int l = 0, alike; l < lines; l += alike) {
        int64_t from = std::max(top, all[l].first);
        for (alike = 1; alike < std::min(TOGETHER, lines - l) && std::max(top, all[l + alike].first) == from;) alike++;
        if (from < to)
          with_constant<TOGETHER>(alike, [&](auto n) { visit(n, all + l, at(from), from, to - from, ahead); });
      }
    }
    Prefetcher idle{reinterpret_cast<uintptr_t>(block), 0};
    auto next = [&](int l, int64_t from, bool seen) { return find(all[l].sees, from, p.block, seen); };
    for (int l = 0, alike; l < lines; l += alike) {
      // In a chunk of a prompt, and among the heads of one query, lines begin with the same long run of the block.
      int64_t start = next(l, 0, true), common = next(l, start, false);
      for (alike = 1; alike < std::min(TOGETHER, lines - l) && next(l + alike, 0, true) == start; alike++)
        common = std::min(common, next(l + alike, start, false));
      if (start < common)
        with_constant<TOGETHER>(alike,
                                [&](auto n) { visit(n, all + l, block + start * dim, end, common - start, idle); });
      for (int own = l; own < l + alike; own++) {
        int64_t index = end + common - start;
        for (int64_t from = next(own, common, true); from < p.block;) {
          int64_t to = next(own, from, false);
          visit(std::integral_constant<int, 1>{}, all + own, block + from * dim, index, to - from, idle);
          index += to - from;
          from = next(own, to, true);
        }
      }
    }
  };

  walk(p.keys, p.block_keys, 4 * STEP * sizeof(T),
       [&](auto n, Line* first, const T* keys, int64_t at, int64_t count, Prefetcher& ahead) {
         score<n>(first, keys, at, count, dim, ahead);
       });
  float totals[LINES];
  for (int l = 0; l < lines; l++) {
    int64_t count = end - all[l].first + std::count(all[l].sees, all[l].sees + p.block, true);
    std::tie(totals[l], p.log_sum[all[l].place]) = softmax(all[l].scores + all[l].first, count, p.scale);
  }
  walk(p.values, p.block_values, std::min<int64_t>(dim, SPAN * STEP) * sizeof(T),
       [&](auto n, Line* first, const T* values, int64_t at, int64_t count, Prefetcher& ahead) {
         mix<n>(first, values, at, count, dim, ahead);
       });
  for (int l = 0; l < lines; l++) {
    float factor = totals[l] == 0 ? 0 : 1 / totals[l];
    for (int64_t i = 0; i < dim; i++) p.output[all[l].place * dim + i] = all[l].total[widened_place<T>(i)] * factor;
  }
}

template <class T>
void attend(Threads team, const Problem<T>& p) {
  std::fill_n(p.output, p.tokens * p.heads * p.dim, 0.0f);
  std::fill_n(p.log_sum, p.tokens * p.heads, -INFINITY);
  int64_t group = p.heads / p.kv_heads, chunks = parts(p.width * group, LINES);
  parallel(team, p.kv_heads * p.rows * chunks, [&](int64_t task) {
    int64_t head = task / chunks / p.rows, row = task / chunks % p.rows, begin = task % chunks * LINES;
    int64_t from = p.offsets[row], limit = (p.blocks < p.rows ? 0 : from) + p.width;
    int64_t to = std::min<int64_t>({p.offsets[row + 1], limit, p.tokens});
    int64_t lines = std::min<int64_t>(LINES, (to - from) * group - begin);
    if (from >= 0 && lines > 0) attend_lines(p, row, head, begin, lines);
  });
}

}  // namespace attention
