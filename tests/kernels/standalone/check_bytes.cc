// Checks the product of `bytes.h` against scalar arithmetic, bit for bit, and prints a digest of all of its results.
#include <cmath>
#include <cstdio>
#include <random>

#include "bytes.h"

using bytes::GROUP;
using bytes::PANEL;

#if defined(__FMA__) || defined(__aarch64__)
constexpr bool FUSED = true;
#else
constexpr bool FUSED = false;
#endif

struct Shape {
  int64_t tokens, outputs, inputs;
};

// The extremes make each sum as large as it can be, with either sign.
enum Numbers { RANDOM, LOWEST_LEVELS, HIGHEST_LEVELS };

struct Case {
  Shape shape;
  int bits;
  int64_t groups;
  std::vector<float> x;
  std::vector<uint32_t> words;
  std::vector<bfloat16> scales;

  Case(Shape shape, int bits, Numbers numbers) : shape(shape), bits(bits), groups(parts(shape.inputs, GROUP)) {
    std::mt19937 random(shape.tokens);
    for (int64_t t = 0; t < shape.tokens; t++)
      for (int64_t i = 0; i < shape.inputs; i++) {
        float extreme = t % 2 ? -3 : 3;
        x.push_back(numbers == RANDOM ? (int(random() % 20001) - 10000) / 777.0f : extreme);
      }
    scales.resize(parts(shape.outputs, PANEL) * PANEL * groups);
    for (bfloat16& scale : scales) scale = 0x3c00 + random() % 0x200;
    words.resize(scales.size() * GROUP * bits / 32);
    uint32_t lowest = bits == 8 ? 0x80808080 : 0x88888888;
    for (uint32_t& word : words) word = numbers == RANDOM ? random() : numbers == LOWEST_LEVELS ? lowest : ~lowest;
  }

  int level(int64_t output, int64_t input) const {
    int64_t fields = 32 / bits, words_of_output = groups * GROUP / fields;
    uint32_t word = words[(output / PANEL * words_of_output + input / fields) * PANEL + output % PANEL];
    return int32_t(word << (32 - bits * (input % fields + 1))) >> (32 - bits);
  }

  float expected(int64_t token, int64_t output) const {
    const float* inputs = &x[token * shape.inputs];
    float total = 0;
    for (int64_t g = 0; g < groups; g++) {
      int64_t begin = g * GROUP, end = std::min(begin + GROUP, shape.inputs);
      float peak = 0;
      for (int64_t i = begin; i < end; i++) peak = std::max(peak, std::abs(inputs[i]));
      int sum = 0;
      for (int64_t i = begin; i < end && peak > 0; i++) sum += level(output, i) * std::lrint(inputs[i] * (127 / peak));
      float scale = to_float(scales[(output / PANEL * groups + g) * PANEL + output % PANEL]) * (peak / 127);
      total = FUSED ? std::fma(float(sum), scale, total) : sum * scale + total;
    }
    return total;
  }
};

template <int BITS>
void check(Shape shape, Numbers numbers, uint64_t& digest) {
  Case given(shape, BITS, numbers);
  std::vector<float> y(shape.tokens * shape.outputs, NAN);
  Threads team({}, 0);
  bytes::Inputs rounded = bytes::round_inputs<BITS>(team, given.x.data(), shape.tokens, shape.inputs);
  bytes::multiply<BITS>(team, rounded, {given.words.data(), given.scales.data()}, y.data(), shape.outputs);
  for (int token = 0; token < shape.tokens; token++)
    for (int output = 0; output < shape.outputs; output++) {
      float result = y[token * shape.outputs + output], expected = given.expected(token, output);
      digest = digest * 1000003 + load<uint32_t>(&result);
      if (load<uint32_t>(&result) == load<uint32_t>(&expected)) continue;
      std::fprintf(stderr, "%d bits, token %d of %d, output %d: %a, not %a\n", BITS, token, int(shape.tokens), output,
                   result, expected);
      std::exit(1);
    }
}

int main() {
  // Each remainder of tokens, either side of where AMX begins, a part of its tile, and more than a block.
  Shape shapes[] = {{1, 1, 1},    {2, 19, 45},  {3, 48, 96},  {4, 35, 300}, {9, 80, 64},
                    {63, 17, 33}, {64, 33, 70}, {77, 48, 96}, {209, 19, 45}};
  uint64_t digest = 0;
  for (Shape shape : shapes)
    for (Numbers numbers : {RANDOM, LOWEST_LEVELS, HIGHEST_LEVELS}) {
      check<8>(shape, numbers, digest);
      check<4>(shape, numbers, digest);
    }
#if defined(EMULATED_AMX)
  if (matrix_unit::byte_products == 0) {
    std::fputs("the matrix unit was never used\n", stderr);
    return 1;
  }
#endif
  std::printf("%016llx\n", static_cast<unsigned long long>(digest));
}
