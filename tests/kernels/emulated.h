// AVX-512 with VNNI and BF16, written out from Intel's manual, so that those paths run on any x86 with AVX2.
#include <bits/stdc++.h>
#include <immintrin.h>

#include "xla/ffi/api/ffi.h"

#define __AVX512F__ 1
#define __AVX512VNNI__ 1
#define __AVX512BF16__ 1
#define asm  // no register holds such a vector
#define volatile(...)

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

#undef _mm512_extractf32x8_ps
#define _mm512_extractf32x8_ps(v, half) _mm256_loadu_ps(lanes<float>(v).data() + 8 * half)
#define _mm512_castps512_ps256(v) _mm512_extractf32x8_ps(v, 0)
#define _mm512_fmadd_ps fused
#define _mm512_dpwssd_epi32 integer_pairs
#define _mm512_dpbf16_ps bfloat16_pairs
