// AVX-512 with VNNI and BF16, and AMX, written out from Intel's manual, so that those paths run on any x86 with AVX2.
//
// AMX takes bfloat16 products away from AVX-512, so it does those only if the command defines __AMX_BF16__.
#include <bits/stdc++.h>
#include <cpuid.h>
#include <immintrin.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "xla/ffi/api/ffi.h"

#define __AVX512F__ 1
#define __AVX512VNNI__ 1
#define __AVX512BF16__ 1
#define __AMX_TILE__ 1
#define __AMX_INT8__ 1
#define asm  // no register holds such a vector
#define volatile(...)
#define __get_cpuid_count(leaf, subleaf, a, b, c, d) (*(a) = *(b) = *(c) = *(d) = ~0u)  // has every feature
#define syscall(...) 0                                                                  // and may use the tiles

template <class To, class From>
std::array<To, 64 / sizeof(To)> lanes(const From& v) {
  std::array<To, 64 / sizeof(To)> result;
  std::memcpy(&result, &v, 64);
  return result;
}

inline __m512 fused(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; i++) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
}

inline __m512i integer_pairs(__m512i c, __m512i a, __m512i b) {
  auto x = lanes<int16_t>(a), y = lanes<int16_t>(b);
  auto sums = (__v16si)c;
  for (int i = 0; i < 32; i++) sums[i / 2] += x[i] * y[i];
  return (__m512i)sums;
}

inline __m512 bfloat16_pairs(__m512 c, __m512bh a, __m512bh b) {
  auto x = (__v16su)a, y = (__v16su)b;
  return fused((__m512)(x << 16), (__m512)(y << 16), fused((__m512)(x >> 16 << 16), (__m512)(y >> 16 << 16), c));
}

inline __m512i byte_quads(__m512i c, __m512i a, __m512i b) {
  auto x = lanes<uint8_t>(a);
  auto y = lanes<int8_t>(b);
  auto sums = (__v16si)c;
  for (int i = 0; i < 64; i++) sums[i / 4] += x[i] * y[i];
  return (__m512i)sums;
}

// It aborts where the processor would fault: on a tile with no shape, and on shapes that do not fit together.
namespace matrix_unit {

struct Tile {
  int rows, bytes;
  uint8_t data[16][64];
};
inline thread_local Tile tiles[8];
inline std::atomic<int64_t> byte_products{0};  // lets a test see that the unit was used

inline void require(bool condition) {
  if (!condition) std::abort();
}

inline Tile& configured(int number) {
  require(tiles[number].rows > 0 && tiles[number].bytes > 0);
  return tiles[number];
}

inline void release() { std::fill_n(tiles, 8, Tile{}); }

inline void configure(const void* from) {
  auto* config = static_cast<const uint8_t*>(from);
  require(config[0] == 1 && std::count(config + 1, config + 16, 0) == 15);
  for (int i = 0; i < 8; i++) {
    tiles[i] = {config[48 + i], config[16 + 2 * i] | config[17 + 2 * i] << 8, {}};
    require(tiles[i].rows <= 16 && tiles[i].bytes <= 64);
  }
}

inline void zero(int number) { std::memset(configured(number).data, 0, sizeof(Tile::data)); }

inline void load(int number, const void* from, int64_t stride) {
  Tile& tile = configured(number);
  for (int r = 0; r < tile.rows; r++) std::memcpy(tile.data[r], (const char*)from + r * stride, tile.bytes);
}

inline void store(int number, void* to, int64_t stride) {
  Tile& tile = configured(number);
  for (int r = 0; r < tile.rows; r++) std::memcpy((char*)to + r * stride, tile.data[r], tile.bytes);
}

// Calls `add` with each word of the sums, and the words of the two operands that meet in it.
template <class Sum, class Factor, class Add>
void multiply(int sums, int left, int right, Add add) {
  Tile &c = configured(sums), &a = configured(left), &b = configured(right);
  require(sums != left && sums != right && left != right);
  require(c.rows == a.rows && c.bytes == b.bytes && a.bytes == 4 * b.rows);
  for (int m = 0; m < c.rows; m++)
    for (int k = 0; k < b.rows; k++)
      for (int n = 0; n < c.bytes; n += 4) add((Sum&)c.data[m][n], (Factor*)&a.data[m][4 * k], (Factor*)&b.data[k][n]);
}

inline void multiply_bytes(int sums, int left, int right) {
  byte_products++;
  multiply<int32_t, int8_t>(sums, left, right, [](int32_t& sum, int8_t* a, int8_t* b) {
    for (int i = 0; i < 4; i++) sum += a[i] * b[i];
  });
}

// The processor rounds these sums in another order.
inline void multiply_bfloat16(int sums, int left, int right) {
  multiply<float, uint16_t>(sums, left, right, [](float& sum, uint16_t* a, uint16_t* b) {
    auto widened = [](uint32_t bits) { return __builtin_bit_cast(float, bits << 16); };
    for (int i = 0; i < 2; i++) sum = std::fma(widened(a[i]), widened(b[i]), sum);
  });
}

}  // namespace matrix_unit

#undef _mm512_extractf32x8_ps
#define _mm512_extractf32x8_ps(v, half) _mm256_loadu_ps(lanes<float>(v).data() + 8 * half)
#define _mm512_castps512_ps256(v) _mm512_extractf32x8_ps(v, 0)
#define _mm512_fmadd_ps fused
#define _mm512_dpwssd_epi32 integer_pairs
#define _mm512_dpbf16_ps bfloat16_pairs
#define _mm512_dpbusd_epi32 byte_quads
#define _mm512_cvtepu16_epi32(v) __builtin_convertvector((__v16hu)(v), __v16su)

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_stored
#undef _tile_dpbssd
#undef _tile_dpbf16ps
#define _tile_loadconfig matrix_unit::configure
#define _tile_release matrix_unit::release
#define _tile_zero matrix_unit::zero
#define _tile_loadd matrix_unit::load
#define _tile_stream_loadd matrix_unit::load
#define _tile_stored matrix_unit::store
#define _tile_dpbssd matrix_unit::multiply_bytes
#define _tile_dpbf16ps matrix_unit::multiply_bfloat16
