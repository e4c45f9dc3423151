// The exact sums of `byte_products.h` on Intel's matrix unit, for 16 tokens and two panels at a time.
//
// The tokens are the left operand. A panel's group is the right one as it lies, with a row for each quad of inputs.
#pragma once

#include "amx_tiles.h"
#include "byte_products.h"

#if defined(__AMX_INT8__)
namespace amx {

// Tiles 0 and 1 hold the panels' sums, 2 and 3 their levels, and 4 the tokens' inputs.
template <int BITS>
class GroupProducts {
  static constexpr Shape SUMS{SIDE, bytes::PANEL}, LEVELS{bytes::QUADS, bytes::PANEL}, INPUTS{SIDE, bytes::QUADS};
  Tiles tiles_{SUMS, SUMS, LEVELS, LEVELS, INPUTS};
  bytes::Bytes unpacked_[2][bytes::QUADS];

  // The unit multiplies signed bytes, so levels have no bias here.
  INLINE const void* as_bytes(const uint32_t* words, bytes::Bytes (&room)[bytes::QUADS]) {
    if constexpr (BITS == 8) return words;
    UNROLL for (int quad = 0; quad < bytes::QUADS; quad++) room[quad] = bytes::quad_of_levels<BITS, false>(words, quad);
    publish(room);
    return room;
  }

 public:
  // Each group has scales of its own, so its sums must leave the unit, and that costs most of what the unit saves. This
  // bound is an estimate on the safe side, and has not been timed. It changes no result.
  static constexpr int FEWEST_TOKENS = 64;

  static bool takes(int64_t tokens) { return tokens >= FEWEST_TOKENS && processor::has_amx(); }

  INLINE void load_levels(const uint32_t* first_panel, const uint32_t* second_panel) {
    const void* first = as_bytes(first_panel, unpacked_[0]);
    const void* second = as_bytes(second_panel, unpacked_[1]);
    _tile_loadd(2, first, sizeof(bytes::Bytes));
    _tile_loadd(3, second, sizeof(bytes::Bytes));
  }

  // The vector units are free until `finish`.
  INLINE void start(const bytes::Group* tokens) {
    _tile_loadd(4, tokens->inputs, sizeof(bytes::Group));
    _tile_zero(0);
    _tile_dpbssd(0, 4, 2);
    _tile_zero(1);
    _tile_dpbssd(1, 4, 3);
  }

  INLINE void finish(Ints (&sums)[SIDE][2]) {
    _tile_stored(0, &sums[0][0], sizeof sums[0]);
    _tile_stored(1, &sums[0][1], sizeof sums[0]);
  }
};

}  // namespace amx
#endif
