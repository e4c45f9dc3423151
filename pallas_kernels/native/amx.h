// y = x W^T for bfloat16 weights, on Intel's matrix unit.
//
// The weights are the left operand, which it takes row by row, so the checkpoint's layout serves. Each token is a
// column of the right one, and columns never meet: a token's result does not depend on the others.
#pragma once

#include "amx_tiles.h"
#include "matmul.h"

#if defined(__AMX_BF16__)
namespace amx {

constexpr int STREAMS = 8;  // in which the next task's weights are prefetched

// It must not depend on the tokens, since `dense` rounds differently.
inline bool takes(const Product& p) { return p.outputs >= SIDE && p.inputs % STEP == 0 && processor::has_amx(); }

// Tiles 0 to 3 hold sums, 4 and 5 weights, and 6 and 7 the inputs of `width` tokens each.
inline Tiles tiles_for(int64_t width) {
  Shape by_token{SIDE, width}, whole{SIDE, SIDE};
  return Tiles{by_token, by_token, by_token, by_token, whole, whole, by_token, by_token};
}

// Two tiles of outputs, from the rows `tops`, for one or two blocks of tokens from `first` on.
template <int BLOCKS>
void panel(const Product& p, const bfloat16* weights, const int64_t (&tops)[2], int64_t own, const uint32_t* x,
           int64_t first, int64_t width, Prefetcher& shared) {
  Prefetcher ahead = shared;
  int64_t row = p.inputs * sizeof(bfloat16), block = p.inputs / 2 * width;
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (int64_t i = 0; i < p.inputs; i += STEP, x += SIDE * width) {
    UNROLL for (int k = 0; k < SIDE / STREAMS; k++) ahead.step_once<STREAMS>();
    _tile_loadd(6, x, 4 * width);
    _tile_stream_loadd(4, weights + tops[0] * p.inputs + i, row);
    _tile_dpbf16ps(0, 4, 6);
    UNROLL for (int k = 0; k < SIDE / STREAMS; k++) ahead.step_once<STREAMS>();
    _tile_stream_loadd(5, weights + tops[1] * p.inputs + i, row);
    _tile_dpbf16ps(1, 5, 6);
    if constexpr (BLOCKS == 2) {
      _tile_loadd(7, x + block, 4 * width);
      _tile_dpbf16ps(2, 4, 7);
      _tile_dpbf16ps(3, 5, 7);
    }
  }
  shared = ahead;
  alignas(LINE) float sums[2][2][SIDE][SIDE];  // by block of tokens, tile of outputs, output and token
  _tile_stored(0, sums[0][0], LINE);
  _tile_stored(1, sums[0][1], LINE);
  _tile_stored(2, sums[1][0], LINE);
  _tile_stored(3, sums[1][1], LINE);
  for (int64_t t = 0; t < std::min(BLOCKS * width, p.tokens - first); t++)
    for (int k : {0, 1})
      for (int64_t o = std::max<int64_t>(0, own - tops[k]); o < SIDE; o++)
        p.y[(first + t) * p.outputs + tops[k] + o] = sums[t / SIDE][k][o][t % SIDE];
}

inline void multiply(Threads team, const Product& p, const bfloat16* weights) {
  static thread_local Scratch scratch;
  int64_t width = std::min<int64_t>(p.tokens, SIDE), blocks = parts(p.tokens, width), pairs = p.inputs / 2;
  uint32_t* x = scratch.get<uint32_t>(blocks * pairs * width);  // by block, pair of inputs, and token
  parallel(team, blocks, [&](int64_t b) {
    for (int64_t i = 0; i < p.inputs; i += STEP)
      for (int64_t t = 0, token = b * width; t < width; t++, token++) {
        bfloat16 step[STEP] = {};
        if (token < p.tokens) dense::arrange<bfloat16>(p.x + token * p.inputs + i, STEP, step, 0);
        for (int k = 0; k < SIDE; k++) x[(b * pairs + i / 2 + k) * width + t] = load<uint32_t>(step + 2 * k);
      }
  });
  parallel(team, parts(p.outputs, 2 * SIDE), [&](int64_t task) {
    // The last tiles move back to end with the matrix, and write only what is this task's own.
    int64_t own = task * 2 * SIDE, tops[] = {std::min(own, p.outputs - SIDE), std::min(own + SIDE, p.outputs - SIDE)};
    uintptr_t row = p.inputs * sizeof(bfloat16), next = reinterpret_cast<uintptr_t>(weights) + (own + 2 * SIDE) * row;
    Prefetcher ahead{next, static_cast<uintptr_t>(parts(LINE, parts(blocks, 2))), 2 * SIDE / STREAMS * row};
    Tiles tiles = tiles_for(width);
    for (int64_t b = 0; b < blocks; b += 2)
      with_constant<2>(
          blocks - b, [&](auto n) { panel<n>(p, weights, tops, own, x + b * pairs * width, b * width, width, ahead); });
  });
}

}  // namespace amx
#endif
