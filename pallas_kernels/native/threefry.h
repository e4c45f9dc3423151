// Threefry-2x32 with 20 rounds (Salmon et al., 2011), which is the generator of jax.random.
#pragma once

#include "simd.h"

namespace threefry {

constexpr int ROTATIONS[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
constexpr uint32_t PARITY = 0x1BD11BDA;

// Encrypts the blocks (0, counters[i]). The compiler vectorises the loop over them.
inline void encrypt(const uint32_t* key, const uint32_t* __restrict counters, int64_t count, uint32_t* __restrict first,
                    uint32_t* __restrict second) {
  const uint32_t schedule[3] = {key[0], key[1], key[0] ^ key[1] ^ PARITY};
  for (int64_t i = 0; i < count; i++) {
    uint32_t a = schedule[0];
    uint32_t b = schedule[1] + counters[i];
    UNROLL for (int group = 0; group < 5; group++) {
      UNROLL for (int rotation : ROTATIONS[group % 2]) {
        a += b;
        b = (b << rotation | b >> (32 - rotation)) ^ a;
      }
      a += schedule[(group + 1) % 3];
      b += schedule[(group + 2) % 3] + group + 1;
    }
    first[i] = a;
    second[i] = b;
  }
}

}  // namespace threefry
