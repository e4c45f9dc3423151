// y = x W^T for bfloat16 on Intel's matrix unit, which takes 16 rows of the checkpoint's own layout as a tile.
//
// Every number of tokens goes this way, and a column of a tile does not depend on the others.
#pragma once

#include "matmul.h"

namespace amx {

constexpr int SIDE = 16, TILE_WORDS = SIDE * SIDE;

inline bool suits(const Product& p) { return p.outputs % SIDE == 0 && p.inputs % STEP == 0; }

inline void multiply(Threads team, const Product& p, const bfloat16* weights) {
  static thread_local Scratch scratch;
  int64_t steps = p.inputs / STEP, groups = parts(p.tokens, SIDE), pairs = parts(groups, 2);
  uint32_t* x = scratch.get<uint32_t>(groups * steps * TILE_WORDS);  // [groups, steps, pairs of inputs, tokens]
  parallel(team, groups, [&](int64_t g) {
    for (int64_t t = g * SIDE; t < std::min(p.tokens, (g + 1) * SIDE); t++)
      for (int64_t step = 0; step < steps; step++) {
        bfloat16 numbers[STEP];
        dense::arrange<bfloat16>(p.x + t * p.inputs + step * STEP, STEP, numbers, 0);
        for (int j = 0; j < SIDE; j++)
          x[(g * steps + step) * TILE_WORDS + j * SIDE + t % SIDE] = load<uint32_t>(numbers + 2 * j);
      }
  });
  parallel(team, p.outputs / SIDE, [&](int64_t task) {
    alignas(LINE) uint8_t shapes[LINE] = {1};
    for (int tile = 0; tile < 5; tile++) shapes[16 + 2 * tile] = LINE, shapes[48 + tile] = SIDE;
    asm volatile("ldtilecfg %0" ::"m"(shapes) : "memory");
    const bfloat16* rows = weights + task * SIDE * p.inputs;
    uintptr_t row_bytes = 2 * p.inputs;
    Prefetcher ahead{reinterpret_cast<uintptr_t>(rows) + SIDE * row_bytes, static_cast<uintptr_t>(parts(LINE, pairs)),
                     row_bytes};
    for (int64_t g = 0; g < groups; g += 2) {
      _tile_zero(0);
      _tile_zero(1);
      for (int64_t step = 0; step < steps; step++) {
        ahead.step<SIDE>();
        _tile_loadd(2, rows + step * STEP, row_bytes);
        _tile_loadd(3, x + (g * steps + step) * TILE_WORDS, LINE);
        _tile_dpbf16ps(0, 2, 3);
        if (g + 1 == groups) continue;
        _tile_loadd(4, x + ((g + 1) * steps + step) * TILE_WORDS, LINE);
        _tile_dpbf16ps(1, 2, 4);
      }
      float y[SIDE][2 * SIDE];
      _tile_stored(0, y[0], sizeof y[0]);
      _tile_stored(1, y[0] + SIDE, sizeof y[0]);
      asm volatile("" ::"r"(y) : "memory");
      for (int64_t t = g * SIDE; t < std::min(p.tokens, (g + 2) * SIDE); t++)
        for (int o = 0; o < SIDE; o++) p.y[t * p.outputs + task * SIDE + o] = y[o][t - g * SIDE];
    }
    _tile_release();
  });
}

}  // namespace amx
