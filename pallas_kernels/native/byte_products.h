// The sums of a group's levels times its 8-bit inputs, on each instruction set. They are exact, so all agree.
//
// A level may be -128, but an input lies between -127 and 127. So two products always fit in 16 bits.
#pragma once

#include "simd.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace bytes {

constexpr int GROUP = 32;                // inputs that share a scale, of the weights and of a token alike
constexpr int PANEL = 16;                // outputs whose words lie side by side
constexpr int QUADS = GROUP / 4;         // a lane takes four inputs at a time
constexpr int COLUMNS = REGISTERS / 16;  // vectors of outputs whose levels fill half of the registers

using Bytes = int8_t __attribute__((vector_size(4 * LANES)));

// One token's share of a group. With 4 bits, each eight inputs lie as the even four and then the odd four, as the low
// and the high halves of a word's bytes hold their levels.
struct Group {
  int8_t inputs[GROUP];
  float scale;
  int32_t offset;  // what undoes the bias of the levels
};

// What is added to each level, where the processor wants one factor unsigned.
template <int BITS>
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr int BIAS = 1 << (BITS - 1);
#elif defined(__AVX2__)
constexpr int BIAS = BITS == 4 ? 8 : 0;  // two products of biased 8-bit levels would saturate
#else
constexpr int BIAS = 0;
#endif

// The scales of a vector of outputs. GCC would widen the portable spelling in pieces.
INLINE Floats load_scales(const bfloat16* scales) {
#if defined(__AVX512F__)
  return (Floats)((Words)_mm512_cvtepu16_epi32(load<__m256i>(scales)) << 16);
#elif defined(__AVX2__)
  return (Floats)((Words)_mm256_cvtepu16_epi32(load<__m128i>(scales)) << 16);
#elif defined(__aarch64__)
  return (Floats)vshll_n_u16(vld1_u16(scales), 16);
#else
  using Narrow = uint16_t __attribute__((vector_size(2 * LANES)));
  return (Floats)(__builtin_convertvector(load<Narrow>(scales), Words) << 16);
#endif
}

// The four levels of each output that meet this quad of inputs, with a bias if BIASED.
template <int BITS, bool BIASED>
INLINE Bytes quad_of_levels(const uint32_t* words, int quad) {
  Words fields = load<Words>(words + quad * BITS / 8 * PANEL);
  if constexpr (BITS == 8) {
    return (Bytes)(BIASED ? fields ^ 0x80808080 : fields);
  } else if constexpr (BIASED) {
    return (Bytes)((fields ^ 0x88888888) >> (quad % 2 * 4) & 0x0f0f0f0f);
  } else {
    return (Bytes)(quad % 2 ? fields : fields << 4) >> 4;
  }
}

INLINE Bytes quad_of_inputs(const Group& token, int quad) {
  return (Bytes)in_register(Words{} + load<uint32_t>(token.inputs + 4 * quad));
}

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)

// Adds the products of each lane's four levels and a quad of the token's inputs to that lane.
INLINE Ints add_quad(Bytes levels, const Group& token, int quad, Ints sums) {
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)levels, (__m512i)quad_of_inputs(token, quad));
#elif defined(__AVXVNNI__)
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)levels, (__m256i)quad_of_inputs(token, quad));
#else
  int8x16_t four_quads = vld1q_s8(token.inputs + quad / 4 * 16);
  switch (quad % 4) {  // the lane must be a literal
    case 0:
      return (Ints)vdotq_laneq_s32((int32x4_t)sums, (int8x16_t)levels, four_quads, 0);
    case 1:
      return (Ints)vdotq_laneq_s32((int32x4_t)sums, (int8x16_t)levels, four_quads, 1);
    case 2:
      return (Ints)vdotq_laneq_s32((int32x4_t)sums, (int8x16_t)levels, four_quads, 2);
    default:
      return (Ints)vdotq_laneq_s32((int32x4_t)sums, (int8x16_t)levels, four_quads, 3);
  }
#endif
}

// The N tokens take turns, so that no product waits for the one before.
template <int BITS, int N>
INLINE void add_group(const Bytes (&levels)[COLUMNS][QUADS], const Group* tokens, Ints (&sums)[N][COLUMNS]) {
  UNROLL for (int quad = 0; quad < QUADS; quad++) {
    UNROLL for (int t = 0; t < N; t++) UNROLL for (int c = 0; c < COLUMNS; c++) {
      sums[t][c] = add_quad(levels[c][quad], tokens[t], quad, sums[t][c]);
    }
  }
}

#else

// The sum of each two neighbouring products. Where x86 wants unsigned levels, signed ones give the inputs their signs.
template <int BITS>
INLINE Shorts pair_products(Bytes levels, Bytes inputs) {
#if defined(__AVX512F__)
  if constexpr (BIAS<BITS> == 0) {
    __mmask64 negative = _mm512_movepi8_mask((__m512i)levels);
    inputs = (Bytes)_mm512_mask_sub_epi8((__m512i)inputs, negative, __m512i{}, (__m512i)inputs);
    levels = (Bytes)_mm512_abs_epi8((__m512i)levels);
  }
  return (Shorts)_mm512_maddubs_epi16((__m512i)levels, (__m512i)inputs);
#elif defined(__AVX2__)
  if constexpr (BIAS<BITS> == 0) {
    inputs = (Bytes)_mm256_sign_epi8((__m256i)inputs, (__m256i)levels);
    levels = (Bytes)_mm256_abs_epi8((__m256i)levels);
  }
  return (Shorts)_mm256_maddubs_epi16((__m256i)levels, (__m256i)inputs);
#else
  auto even = [](Bytes pairs) { return (Shorts)((Halves)pairs << 8) >> 8; };
  auto odd = [](Bytes pairs) { return (Shorts)pairs >> 8; };
  return even(levels) * even(inputs) + odd(levels) * odd(inputs);
#endif
}

// Sums stay in 16 bits for as long as they must fit: with 4 bits, 16 products of 15 and 127 make 30,480.
template <int BITS, int N>
INLINE void add_group(const Bytes (&levels)[COLUMNS][QUADS], const Group* tokens, Ints (&sums)[N][COLUMNS]) {
  constexpr int NARROW_QUADS = BITS == 4 ? QUADS : 1;
  const Shorts ones = Shorts{} + 1;
  Shorts pairs[N][COLUMNS];
  UNROLL for (int quad = 0; quad < QUADS; quad++) {
    UNROLL for (int t = 0; t < N; t++) {
      Bytes inputs = quad_of_inputs(tokens[t], quad);
      UNROLL for (int c = 0; c < COLUMNS; c++) {
        Shorts products = pair_products<BITS>(levels[c][quad], inputs);
        if (quad % NARROW_QUADS > 0) products += pairs[t][c];
        pairs[t][c] = in_register(products);
        if ((quad + 1) % NARROW_QUADS == 0) sums[t][c] = multiply_add(pairs[t][c], ones, sums[t][c]);
      }
    }
  }
}

#endif

// A group's levels for COLUMNS vectors of outputs, unpacked once for all of the tokens.
template <int BITS>
struct Unpacked {
  static constexpr bool BIASED = BIAS<BITS> != 0;
  Bytes levels[COLUMNS][QUADS];

  INLINE void unpack(int column, const uint32_t* words) {
    UNROLL for (int quad = 0; quad < QUADS; quad++) levels[column][quad] = quad_of_levels<BITS, BIASED>(words, quad);
  }

  template <int N>
  INLINE void multiply(const Group* tokens, Ints (&sums)[N][COLUMNS]) const {
    UNROLL for (int t = 0; t < N; t++) UNROLL for (int c = 0; c < COLUMNS; c++) {
      sums[t][c] = Ints{} + (BIASED ? tokens[t].offset : 0);
    }
    add_group<BITS>(levels, tokens, sums);
  }
};

}  // namespace bytes
