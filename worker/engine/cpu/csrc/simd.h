// Vectors as wide as the processor has, and the inner loop of every floating-point product.
//
// Each output is summed in the same order however many rows are computed together. A token's logits therefore do
// not depend on its batch, on how its prompt was split, or on whether it was a draft token.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))

// MAX_ROWS x 2 sums, two vectors of weights and a broadcast operand must fit in the vector registers.
#if defined(__AVX512F__)
constexpr int LANES = 16, MAX_ROWS = 8;
#elif defined(__AVX__)
constexpr int LANES = 8, MAX_ROWS = 6;
#else
constexpr int LANES = 4, MAX_ROWS = 6;
#endif
constexpr int PANEL = 2 * LANES;

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Bits = uint32_t __attribute__((vector_size(4 * LANES)));
using Halves = uint16_t __attribute__((vector_size(2 * LANES)));
using bfloat16 = uint16_t;
enum class float16 : uint16_t {};

// Weights and KV pages hold `Stored` values; a 32-bit lane packs DEPTH of them that are next to each other in a sum.
// Activations are multiplied as `Operand`s: float, unless the processor multiplies bfloat16 itself.
#if STORE_BF16 && defined(__AVX512BF16__)
#define DOT_BF16 1
#else
#define DOT_BF16 0
#endif
using Stored = std::conditional_t<STORE_BF16, bfloat16, float>;
template <class Weight>
constexpr int DEPTH_OF = std::is_same_v<Weight, bfloat16> ? 2 : 1;
constexpr int DEPTH = DEPTH_OF<Stored>;
#if DOT_BF16
using Operand = bfloat16;
#else
using Operand = float;
#endif

template <class Vector = Floats>
INLINE Vector load(const void* from) {
  Vector value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class Vector>
INLINE void store(void* to, Vector value) { std::memcpy(to, &value, sizeof value); }

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }
INLINE Bits round_to_upper_half(Floats value) { return (Bits)value + 0x7fff + (((Bits)value >> 16) & 1); }

INLINE void store_as(float* to, Floats value) { store(to, value); }
INLINE void store_as(bfloat16* to, Floats value) {
#if defined(__AVX512BF16__)
  store(to, _mm512_cvtneps_pbh(value));
#else
  store(to, __builtin_convertvector(round_to_upper_half(value) >> 16, Halves));
#endif
}

INLINE float to_float(float value) { return value; }
INLINE float to_float(bfloat16 value) {
  uint32_t bits = uint32_t(value) << 16;
  return load<float>(&bits);
}

INLINE Ints lane_numbers() {
  Ints numbers{};
  for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
  return numbers;
}

template <int SPAN>
INLINE Floats partners_of(Floats value) {
  Floats partners{};
  for (int lane = 0; lane < LANES; lane++) partners[lane] = value[lane ^ SPAN];
  return partners;
}

template <int SPAN = LANES / 2, class Combine>
INLINE float reduce(Floats value, Combine combine) {
  if constexpr (SPAN == 0) return value[0];
  else return reduce<SPAN / 2>(combine(value, partners_of<SPAN>(value)), combine);
}
INLINE float sum_of(Floats value) { return reduce(value, [](Floats a, Floats b) { return a + b; }); }
INLINE float max_of(Floats value) { return reduce(value, maximum); }

// e^x to float precision: 2^n times a Taylor series in what is left. Exactly 0 below -87, so that masks add nothing.
INLINE Floats exp_of(Floats x) {
  const float SHIFT = 12582912.f;  // Adding 1.5 * 2^23 rounds to an integer, which lands in the low bits.
  Floats capped = x > 88.f ? splat(88.f) : x;
  Floats shifted = capped * 1.44269504f + SHIFT, n = shifted - SHIFT;
  Floats r = capped - n * 0.693359375f + n * 2.12194440e-4f;
  Floats series = splat(1.f / 720);
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + term;
  return x < -87.f ? Floats{} : (Floats)((Bits)series + ((Bits)shifted << 23));
}

// ln x for positive, normal x: the exponent, plus an atanh series in the mantissa.
INLINE Floats log_of(Floats x) {
  Ints exponent = ((Ints)x - 0x3f3504f3) >> 23;  // Leaves the mantissa between sqrt(1/2) and sqrt(2).
  Floats mantissa = (Floats)((Bits)x - ((Bits)exponent << 23));
  Floats s = (mantissa - 1.f) / (mantissa + 1.f), series = splat(2.f / 9);
  for (float term : {2.f / 7, 2.f / 5, 2.f / 3, 2.f}) series = series * (s * s) + term;
  return __builtin_convertvector(exponent, Floats) * 0.693147181f + series * s;
}

INLINE Floats widen(const float* from) { return load(from); }
INLINE Floats widen(const float16* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(load<__m256i>(from));
#elif defined(__F16C__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#else
  // Move the fields to where a float has them. The factor corrects the exponent's bias, for subnormals too.
  const Bits bits = __builtin_convertvector(load<Halves>(from), Bits);
  const Floats size = (Floats)((bits & 0x7fff) << 13) * 0x1p112f;
  return (Floats)((Bits)size | ((Bits)(size >= 65536.f) & 0x7f800000) | (bits & 0x8000) << 16);
#endif
}

// One vector of weights, ready to multiply.
template <class Weight>
INLINE Bits unpack(const Weight* from, int) { return (Bits)widen(from); }
INLINE Bits unpack(const bfloat16* from, int pass) {
  Bits lanes = load<Bits>(from);
  return DOT_BF16 ? lanes : pass == 0 ? lanes << 16 : lanes & 0xffff0000;
}

INLINE Floats multiply_add(Floats sums, Bits weights, const float* x) { return sums + (Floats)weights * *x; }
#if DOT_BF16
INLINE Floats multiply_add(Floats sums, Bits weights, const bfloat16* x) {
  return _mm512_dpbf16_ps(sums, (__m512bh)weights, (__m512bh)_mm512_set1_epi32(load<int32_t>(x)));
}
#endif

// Memory to ask for while the inner loop runs: two cache lines, each `stride` bytes further on at every step.
struct Prefetch {
  const char *first, *second;
  int64_t stride;
};

// Makes the compiler hold a value in a register at this point. Left alone, GCC loads the weights again for each row
// and reorders the products until it runs out of registers.
template <class Vector>
INLINE void pin(Vector& value) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(value));
#endif
}

// Running sums for ROWS rows and two vectors of columns.
template <int ROWS>
struct Tile {
  Floats left[ROWS], right[ROWS];

  INLINE Tile() {
#pragma GCC unroll 16
    for (int row = 0; row < ROWS; row++) left[row] = right[row] = Floats{};
  }

  // Adds x[row] . the columns at `a` and `b`, over `steps` lanes of each.
  template <class X, class Weight>
  INLINE void accumulate(const X* x, int64_t x_stride, const Weight* a, const Weight* b, int64_t weight_stride,
                         int steps, Prefetch next) {
    constexpr int STEP = DEPTH_OF<Weight>, PASSES = STEP * sizeof(X) / 4;  // Multiplications that use up a lane.
    for (int step = 0; step < steps; step++) {
      asm("" : "+r"(x));  // One moving pointer, and not one for each row.
      __builtin_prefetch(next.first + step * next.stride, 0, 2);
      if (sizeof(Weight) * STEP * PANEL > 64) __builtin_prefetch(next.second + step * next.stride, 0, 2);
#pragma GCC unroll 2
      for (int pass = 0; pass < PASSES; pass++) {
        Bits first = unpack(a, pass), second = unpack(b, pass);
        pin(first), pin(second);
#pragma GCC unroll 16
        for (int row = 0; row < ROWS; row++) {
          Floats one = multiply_add(left[row], first, x + row * x_stride + pass);
          Floats two = multiply_add(right[row], second, x + row * x_stride + pass);
          pin(one), pin(two);
          left[row] = one, right[row] = two;
        }
      }
      x += STEP, a += weight_stride, b += weight_stride;
    }
  }

  // Calls write(row, left vector, right vector) for each row.
  template <class Write>
  INLINE void each_row(Write write) const {
#pragma GCC unroll 16
    for (int row = 0; row < ROWS; row++) write(row, left[row], right[row]);
  }
};

// Calls `body` with `rows` as a compile-time constant.
template <int ROWS = MAX_ROWS, class Body>
INLINE void with_rows(int rows, Body body) {
  if (rows == ROWS) return body(std::integral_constant<int, ROWS>{});
  if constexpr (ROWS > 1) with_rows<ROWS - 1>(rows, body);
}

constexpr int64_t blocks_of(int64_t size, int64_t count) { return (count + size - 1) / size; }
