// Tree attention. A line, which is one head of one query, lists its keys by position: the cached ones, then those of
// the block that it sees. Every sum follows that list, so it does not matter which keys are cached already.
#pragma once

#include <cmath>

#include "matmul.h"

namespace attention {

constexpr int LINES = 16;  // of a task, which share one read of the cache
constexpr int TILE = 64;   // slots that stay in the first cache for all of those lines

template <class T>
struct Problem {
  const float* queries;                  // [tokens, heads, dim]
  const T *block_keys, *block_values;    // [rows, kv_heads, block, dim]
  const bool* mask;                      // [rows, width, block]
  const T *keys, *values;                // [rows, kv_heads, slots, dim]
  const int32_t *first, *end, *offsets;  // [rows, width], [rows], [rows + 1]
  float *output, *log_sum;
  int64_t tokens, rows, width, block, heads, kv_heads, slots, dim;
  float scale;
};

// The products of a query with `count` consecutive keys.
template <class T>
INLINE void score(const float* query, const T* keys, int64_t count, int64_t dim, float* scores, Prefetcher& ahead) {
  for (int64_t j = 0; j < count; j += 4) {
    Floats acc[4] = {};
    auto add = [&](int k, const T* key, int64_t i) {
      UNROLL for (int half : {0, 1}) acc[k] = multiply_add(widen(key, half), widen(query + i, half), acc[k]);
    };
    const T* key[4];
    UNROLL for (int k = 0; k < 4; k++) key[k] = keys + std::min(j + k, count - 1) * dim;
    int64_t i = 0;
    for (; i + STEP <= dim; i += STEP) {
      ahead.step<(4 * STEP * sizeof(T) + LINE - 1) / LINE>();
      UNROLL for (int k = 0; k < 4; k++) add(k, key[k] + i, i);
    }
    if (i < dim) UNROLL for (int k = 0; k < 4; k++) add(k, Padded<T>(key[k] + i, dim - i).numbers, i);
    store(scores + j, sums(acc[0], acc[1], acc[2], acc[3]));
  }
}

// Adds `count` consecutive values to `total`, each with its weight.
template <class T>
INLINE void mix(const float* weights, const T* values, int64_t count, int64_t dim, Floats* total, Prefetcher& ahead) {
  int64_t steps = dim / STEP;
  for (int64_t first = 0; first < steps; first += 4)
    with_constant<4>(steps - first, [&](auto constant) {
      constexpr int n = decltype(constant)::value;
      Prefetcher own = ahead;
      Floats acc[2 * n];
      UNROLL for (int k = 0; k < 2 * n; k++) acc[k] = total[2 * first + k];
      for (int64_t j = 0; j < count; j++) {
        own.step<(n * STEP * sizeof(T) + LINE - 1) / LINE>();
        UNROLL for (int k = 0; k < 2 * n; k++) {
          acc[k] = multiply_add(widen(values + j * dim + (first + k / 2) * STEP, k % 2), splat(weights[j]), acc[k]);
        }
      }
      UNROLL for (int k = 0; k < 2 * n; k++) total[2 * first + k] = acc[k];
      ahead = own;
    });
  for (int64_t j = 0; dim % STEP && j < count; j++) {
    Padded<T> end(values + j * dim + steps * STEP, dim % STEP);
    for (int k : {0, 1})
      total[2 * steps + k] = multiply_add(widen(end.numbers, k), splat(weights[j]), total[2 * steps + k]);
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

// Some lines of one row that share a KV head.
template <class T>
void attend_lines(const Problem<T>& p, int64_t row, int64_t head, int64_t begin, int lines) {
  static thread_local Scratch scratch;
  int64_t group = p.heads / p.kv_heads, dim = p.dim, padded = parts(dim, STEP) * STEP;
  int64_t end = std::clamp<int64_t>(p.end[row], 0, p.slots), lowest = end;
  int64_t room = 2 * padded + parts(end + p.block + LANES, LANES) * LANES;
  float* memory = scratch.get<float>(lines * room);
  struct Line {
    float *query, *total, *scores;  // the scores are by slot, and those of the block follow
    const bool* sees;
    int64_t first, place;
  } all[LINES];
  for (int l = 0; l < lines; l++) {
    int64_t token = (begin + l) / group, node = row * p.width + token;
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

  // Calls visit(line, entries, index of the first score, count, prefetcher) over each line's list.
  auto walk = [&](const T* cache, const T* block, int64_t bytes_a_step, auto visit) {
    cache += (row * p.kv_heads + head) * p.slots * dim;
    block += (row * p.kv_heads + head) * p.block * dim;
    for (int64_t top = lowest; top < end; top += TILE) {
      uintptr_t next = reinterpret_cast<uintptr_t>(cache) + (top + TILE) * dim * sizeof(T);
      Prefetcher ahead{next, static_cast<uintptr_t>(top + TILE < end ? parts(bytes_a_step, lines) : 0)};
      for (int l = 0; l < lines; l++) {
        int64_t from = std::max(top, all[l].first), to = std::min(top + TILE, end);
        if (from < to) visit(all[l], cache + from * dim, from, to - from, ahead);
      }
    }
    Prefetcher idle{reinterpret_cast<uintptr_t>(block), 0};
    for (int l = 0; l < lines; l++)
      for (int64_t from = 0, to, index = end; from < p.block; index += to - from, from = to + 1) {
        to = std::find(all[l].sees + from, all[l].sees + p.block, false) - all[l].sees;
        if (from < to) visit(all[l], block + from * dim, index, to - from, idle);
      }
  };

  walk(p.keys, p.block_keys, 4 * STEP * sizeof(T),
       [&](Line& line, const T* keys, int64_t at, int64_t n, Prefetcher& ahead) {
         Prefetcher own = ahead;
         score(line.query, keys, n, dim, line.scores + at, own);
         ahead = own;
       });
  float totals[LINES];
  for (int l = 0; l < lines; l++) {
    int64_t count = end - all[l].first + std::count(all[l].sees, all[l].sees + p.block, true);
    std::tie(totals[l], p.log_sum[all[l].place]) = softmax(all[l].scores + all[l].first, count, p.scale);
  }
  walk(p.values, p.block_values, std::min<int64_t>(dim, 4 * STEP) * sizeof(T),
       [&](Line& line, const T* values, int64_t at, int64_t n, Prefetcher& ahead) {
         mix(line.scores + at, values, n, dim, reinterpret_cast<Floats*>(line.total), ahead);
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
    int64_t from = p.offsets[row], to = std::min<int64_t>({p.offsets[row + 1], from + p.width, p.tokens});
    int64_t lines = std::min<int64_t>(LINES, (to - from) * group - begin);
    if (from >= 0 && lines > 0) attend_lines(p, row, head, begin, lines);
  });
}

}  // namespace attention
