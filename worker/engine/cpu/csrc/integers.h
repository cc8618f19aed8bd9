// Products of bytes, as each processor has them: VNNI, AVX-512 or AVX2 without it, and a portable form. Integer sums
// are exact, so all give the same results.
#pragma once
#include "simd.h"

using Shorts = int16_t __attribute__((vector_size(4 * LANES)));
using UnsignedShorts = uint16_t __attribute__((vector_size(4 * LANES)));
using Bytes = int8_t __attribute__((vector_size(LANES)));
using BytePairs = int8_t __attribute__((vector_size(2 * LANES)));

// Without VNNI, products are summed in 16 bits, two at each step, and to widen a sum costs as much as a step. So
// activations are scaled until those that meet in SHARED_STEPS steps add up to at most SUM_LIMIT, of either sign. That
// costs little precision, and none where one outlier sets the scale.
constexpr int SUM_LIMIT = 128;
template <int BITS>
constexpr int SHARED_STEPS = BITS == 8 ? 2 : 1;

INLINE Ints low_halves(Ints pairs) { return (Ints)((Bits)pairs << 16) >> 16; }
INLINE Ints high_halves(Ints pairs) { return pairs >> 16; }
INLINE Ints broadcast(const void* word) { return load<int32_t>(word) + Ints{}; }

// Two signed bytes for each lane, as the halves of that lane.
INLINE Ints widen_pairs(const void* from) {
#if defined(__AVX512BW__)
  return (Ints)_mm512_cvtepi8_epi16(load<__m256i>(from));
#elif defined(__AVX2__) && !defined(__AVX512F__)
  return (Ints)_mm256_cvtepi8_epi16(load<__m128i>(from));
#else
  return (Ints)__builtin_convertvector(load<BytePairs>(from), Shorts);
#endif
}

// Twice a 4-bit float is a whole number from -12 to 12. With this added it is unsigned, as a weight must be.
constexpr int FLOAT_CODE_ZERO = 12;

// That number, for the 4-bit float in each byte.
INLINE Bits look_up_floats(Bits codes) {
  [[maybe_unused]] static constexpr uint8_t TABLE[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
#if defined(__AVX512BW__)
  return (Bits)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(TABLE)), (__m512i)codes);
#elif defined(__AVX2__) && !defined(__AVX512F__)
  return (Bits)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(TABLE)), (__m256i)codes);
#else
  using Codes = int8_t __attribute__((vector_size(4 * LANES)));
  const Codes low = (Codes)codes & 7, is_negative = (Codes)codes > 7;
  const Codes size = low + ((low > 4) & (low - 4)) + ((low == 7) & 2);
  return (Bits)((size ^ is_negative) - is_negative + int8_t(FLOAT_CODE_ZERO));
#endif
}

// Half of 2^(byte - 127) for each lane. The two smallest read as 0: they are subnormal, and slow to multiply.
INLINE Floats halved_powers(const void* from) {
#if defined(__AVX512F__)
  const Ints exponents = (Ints)_mm512_cvtepu8_epi32(load<__m128i>(from));
#elif defined(__AVX2__)
  const Ints exponents = (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from)));
#else
  const Ints exponents = __builtin_convertvector(load<Bytes>(from), Ints) & 0xff;
#endif
  return (Floats)((exponents + (exponents > 0)) << 23);  // A comparison gives -1 where it holds.
}

// Unsigned bytes times signed ones, with neighbours added.
INLINE Shorts multiply_bytes(Bits weights, Ints x) {
#if defined(__AVX512BW__)
  return (Shorts)_mm512_maddubs_epi16((__m512i)weights, (__m512i)x);
#elif defined(__AVX2__) && !defined(__AVX512F__)
  return (Shorts)_mm256_maddubs_epi16((__m256i)weights, (__m256i)x);
#else
  const Shorts even = (Shorts)((UnsignedShorts)x << 8) >> 8, odd = (Shorts)x >> 8;
  return ((Shorts)weights & 0xff) * even + (Shorts)((UnsignedShorts)weights >> 8) * odd;
#endif
}

// Each lane's two signed halves times those of `b`, added.
INLINE Ints multiply_halves(Ints a, Ints b) {
#if defined(__AVX512BW__)
  return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__) && !defined(__AVX512F__)
  return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
  return low_halves(a) * low_halves(b) + high_halves(a) * high_halves(b);
#endif
}

#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__))
INLINE Ints add_byte_products(Ints sums, Bits weights, Ints x) {
#if defined(__AVX512F__)
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)x);
#else
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)weights, (__m256i)x);
#endif
}

// Sums of STEPS x 4 products in each lane, times a factor. `add` takes the next four.
template <int BITS, int STEPS, bool HAS_FACTOR>
class Dot {
  static constexpr bool FITS_A_HALF = ((1 << BITS) - 1) * SUM_LIMIT * 2 * STEPS < 1 << 15;
  Ints sum{};

 public:
  static INLINE Ints prepare(Ints factor) { return FITS_A_HALF ? factor & 0xffff : factor; }

  INLINE void add(int step, Ints& total, Bits weights, Ints x, Ints factor) {
    sum = add_byte_products(sum, weights, x);
    if (step == STEPS - 1) total += !HAS_FACTOR ? sum : FITS_A_HALF ? multiply_halves(sum, factor) : sum * factor;
  }
};
#else
template <int BITS, int STEPS, bool HAS_FACTOR>
class Dot {
  // As many steps as 16 bits can add up.
  static constexpr int RUN = std::min(STEPS, SHARED_STEPS<BITS> * ((1 << 15) / SUM_LIMIT >> BITS));
  Shorts sum;

 public:
  static INLINE Ints prepare(Ints factor) { return (Ints)(((Bits)factor & 0xffff) | (Bits)factor << 16); }

  INLINE void add(int step, Ints& total, Bits weights, Ints x, Ints factor) {
    sum = step % RUN ? sum + multiply_bytes(weights, x) : multiply_bytes(weights, x);
    pin(sum);
    if (step % RUN == RUN - 1) total += multiply_halves((Ints)sum, HAS_FACTOR ? factor : 0x10001 + Ints{});
  }
};
#endif
