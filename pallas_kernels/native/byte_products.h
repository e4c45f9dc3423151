// The sums of a group's levels times its 8-bit inputs, on each instruction set. They are exact, so all agree.
#pragma once

#include "simd.h"

namespace bytes {

constexpr int GROUP = 32;                // inputs that share a scale, of the weights and of a token alike
constexpr int PANEL = 16;                // outputs whose words lie side by side
constexpr int QUADS = GROUP / 4;         // a lane takes four inputs at a time
constexpr int COLUMNS = REGISTERS / 16;  // vectors of outputs whose levels fill half of the registers

// One token's share of a group. With 4 bits, each eight inputs lie as the even four and then the odd four, as the low
// and the high halves of a word's bytes hold their levels.
struct Group {
  int8_t inputs[GROUP];
  float scale;
  int32_t offset;  // what undoes the bias of the levels
};

// The processor wants one factor unsigned, so this is added to each level.
template <int BITS>
constexpr int BIAS = 1 << (BITS - 1);

// Adds the products of four unsigned levels and four signed inputs to their lane.
INLINE Ints multiply_add_bytes(Words levels, Words inputs, Ints sums) {
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)levels, (__m512i)inputs);
#else
  Shorts even_inputs = (Shorts)((Halves)inputs << 8) >> 8, odd_inputs = (Shorts)inputs >> 8;
  sums = multiply_add((Shorts)((Halves)levels & 255), even_inputs, sums);
  return multiply_add((Shorts)((Halves)levels >> 8), odd_inputs, sums);
#endif
}

// A group's levels for COLUMNS vectors of outputs, unpacked once for all of the tokens.
template <int BITS>
struct Unpacked {
  Words levels[COLUMNS][QUADS];

  INLINE void unpack(int column, const uint32_t* words) {
    UNROLL for (int word = 0; word < QUADS * BITS / 8; word++) {
      Words fields = load<Words>(words + word * PANEL);
      if constexpr (BITS == 8) {
        levels[column][word] = fields ^ 0x80808080;
      } else {
        levels[column][2 * word] = (fields ^ 0x88888888) & 0x0f0f0f0f;
        levels[column][2 * word + 1] = ((fields >> 4) ^ 0x88888888) & 0x0f0f0f0f;
      }
    }
  }

  // The N tokens take turns, so that no product waits for the one before.
  template <int N>
  INLINE void multiply(const Group* tokens, Ints (&sums)[N][COLUMNS]) const {
    UNROLL for (int t = 0; t < N; t++) UNROLL for (int c = 0; c < COLUMNS; c++) sums[t][c] = Ints{} + tokens[t].offset;
    UNROLL for (int quad = 0; quad < QUADS; quad++) {
      UNROLL for (int t = 0; t < N; t++) {
        Words inputs = in_register(Words{} + load<uint32_t>(tokens[t].inputs + 4 * quad));
        UNROLL for (int c = 0; c < COLUMNS; c++) sums[t][c] = multiply_add_bytes(levels[c][quad], inputs, sums[t][c]);
      }
    }
  }
};

}  // namespace bytes
