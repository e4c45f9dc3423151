// Vectors of the width that this build targets. What has no portable spelling is here and nowhere else.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(__AVX2__)
constexpr int LANES = 8, REGISTERS = 16;
#elif defined(__x86_64__)
constexpr int LANES = 4, REGISTERS = 16;
#else
constexpr int LANES = 4, REGISTERS = 32;
#endif
constexpr int STEP = 2 * LANES;  // the bfloat16 numbers in a vector
constexpr int LINE = 64;         // the bytes that one prefetch brings

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));
using Shorts = int16_t __attribute__((vector_size(4 * LANES)));
using Halves = uint16_t __attribute__((vector_size(4 * LANES)));
using Four = float __attribute__((vector_size(16)));
using bfloat16 = uint16_t;

template <class V>
INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
INLINE void store(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

// Keeps the compiler from loading a vector again for each use, or regrouping sums until it runs out of registers.
template <class V>
INLINE V in_register(V v) {
#if defined(__AVX2__)
  asm volatile("" : "+v"(v));
#endif
  return v;
}

INLINE Floats splat(float x) { return x - Floats{}; }

template <class V>
INLINE V lesser(V a, V b) {
  return a < b ? a : b;
}

template <class V>
INLINE V greater(V a, V b) {
  return a > b ? a : b;
}

// The build forbids the compiler to fuse or reorder arithmetic, so that every copy of a loop rounds alike.
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  UNROLL for (int i = 0; i < LANES; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
#else
  return a * b + c;
#endif
}

// Adds the products of each pair of 16-bit integers to their lane.
INLINE Ints multiply_add(Shorts a, Shorts b, Ints c) {
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpwssd_epi32((__m512i)c, (__m512i)a, (__m512i)b);
#elif defined(__AVX512F__)
  return in_register(c + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b));
#elif defined(__AVX2__)
  return in_register(c + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b));
#else
  auto low = [](Shorts x) { return (Ints)((Words)x << 16) >> 16; };
  return c + low(a) * low(b) + ((Ints)a >> 16) * ((Ints)b >> 16);
#endif
}

// The sum of each vector's lanes. All four are added in the same order.
INLINE Four sums(Floats a, Floats b, Floats c, Floats d) {
#if defined(__AVX2__)
#if defined(__AVX512F__)
  auto pair = [](__m512 x, __m512 y) { return _mm512_unpacklo_ps(x, y) + _mm512_unpackhi_ps(x, y); };
  __m512 ab = pair(a, b), cd = pair(c, d);
  __m512 wide = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
  __m256 all = _mm512_castps512_ps256(wide) + _mm512_extractf32x8_ps(wide, 1);
#else
  auto pair = [](__m256 x, __m256 y) { return _mm256_unpacklo_ps(x, y) + _mm256_unpackhi_ps(x, y); };
  __m256 ab = pair(a, b), cd = pair(c, d);
  __m256 all = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xee);
#endif
  return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
#else
  auto one = [](Floats v) { return (v[0] + v[2]) + (v[1] + v[3]); };
  return Four{one(a), one(b), one(c), one(d)};
#endif
}

INLINE float sum(Floats v) { return sums(v, v, v, v)[0]; }

// Half of the STEP numbers at `from`, as floats. For bfloat16 those are the even ones or the odd ones, since a shift
// or a mask then widens them.
INLINE Floats widen(const float* from, int half) { return load<Floats>(from + half * LANES); }
INLINE Floats widen(const bfloat16* from, int half) {
  return (Floats)(half ? load<Words>(from) & 0xffff0000 : load<Words>(from) << 16);
}

// Where `widen` puts number i of a row.
template <class T>
INLINE int64_t widened_place(uint64_t i) {
  return std::is_same_v<T, float> ? i : i / STEP * STEP + i % 2 * LANES + i % STEP / 2;
}

INLINE float to_float(float x) { return x; }
INLINE float to_float(bfloat16 x) {
  uint32_t bits = uint32_t{x} << 16;
  return load<float>(&bits);
}

// To the nearest number of type T, with ties to even.
template <class T>
INLINE float rounded(float x) {
  if (std::is_same_v<T, float>) return x;
  uint32_t bits = load<uint32_t>(&x);
  bits = (x != x ? 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
  return load<float>(&bits);
}

// The end of a row that is no multiple of STEP, filled up with zeros.
template <class T>
struct Padded {
  T numbers[STEP] = {};
  Padded() = default;
  Padded(const T* from, int64_t count) { std::memcpy(numbers, from, count * sizeof(T)); }
};

// For x <= 0, to about two units in the last place. It gives 0 below -87, and keeps NaN.
INLINE Floats exponential(Floats x) {
  constexpr float ROUNDER = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  Floats shifted = multiply_add(x, splat(1.44269504f), splat(ROUNDER)), n = shifted - ROUNDER;
  Floats r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
  Floats series = splat(1.0f / 720);
  for (float c : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = multiply_add(series, r, splat(c));
  return (Floats)((Ints)(series * (Floats)(((Words)shifted + 127) << 23)) & ~(x < -87.0f));
}

INLINE int64_t parts(int64_t size, int64_t part) { return (size + part - 1) / part; }

// Aligned room that is kept from call to call.
class Scratch {
  std::vector<char> bytes_;

 public:
  template <class T>
  T* get(int64_t count) {
    bytes_.resize(std::max(bytes_.size(), count * sizeof(T) + LINE));
    return reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(bytes_.data()) + LINE - 1) / LINE * LINE);
  }
};

// Calls `function` with `count`, from 1 to MOST, as a constant.
template <int MOST, class Function>
INLINE void with_constant(int count, Function function) {
  if constexpr (MOST > 1) {
    if (count < MOST) return with_constant<MOST - 1>(count, function);
  }
  function(std::integral_constant<int, MOST>{});
}
