// The shapes of the eight registers of Intel's matrix unit.
#pragma once

#include <initializer_list>

#include "processor.h"
#include "simd.h"

#if defined(__AMX_TILE__)
namespace amx {

constexpr int SIDE = 16;  // a tile has at most this many rows, each of as many words

// GCC's intrinsics do not declare all of the memory that they read, so it might put off the writes to it.
INLINE void publish(const void* memory) { asm volatile("" ::"r"(memory) : "memory"); }

struct Shape {
  int64_t rows, words;
};

// Gives this thread's tiles their shapes, from tile 0 on, for as long as it lives.
class Tiles {
  uint8_t palette_ = 1, unused_[15] = {};
  uint16_t bytes_[16] = {};
  uint8_t rows_[16] = {};

 public:
  explicit Tiles(std::initializer_list<Shape> shapes) {
    int tile = 0;
    for (Shape shape : shapes) {
      rows_[tile] = shape.rows;
      bytes_[tile] = 4 * shape.words;
      tile++;
    }
    publish(this);
    _tile_loadconfig(this);
  }
  ~Tiles() { _tile_release(); }
};

}  // namespace amx
#endif
