// Lets any processor run the kernels' AVX-512 code, a lane at a time. With -DVNNI, their VNNI code.
#include <omp.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#undef __x86_64__
#define __AVX512F__ 1
#define __AVX512BW__ 1
#ifdef VNNI
#define __AVX512VNNI__ 1
#endif

template <class T, int BYTES = 64>
struct Lanes {
  typedef T Of __attribute__((vector_size(BYTES)));
};
using __m128i = Lanes<long long, 16>::Of;
using __m256i = Lanes<long long, 32>::Of;
using __m512i = Lanes<long long>::Of;

static __m512i _mm512_cvtepi8_epi16(__m256i a) {
  return (__m512i)__builtin_convertvector((Lanes<int8_t, 32>::Of)a, Lanes<int16_t>::Of);
}

static __m512i _mm512_cvtepu8_epi32(__m128i a) {
  return (__m512i)__builtin_convertvector((Lanes<uint8_t, 16>::Of)a, Lanes<int32_t>::Of);
}

static __m512i _mm512_broadcast_i32x4(__m128i a) { return __m512i{a[0], a[1], a[0], a[1], a[0], a[1], a[0], a[1]}; }

static __m512i _mm512_shuffle_epi8(__m512i a, __m512i b) {
  Lanes<int8_t>::Of out;
  for (int i = 0; i < 64; i++) {
    const int8_t place = ((Lanes<int8_t>::Of)b)[i];
    out[i] = place < 0 ? 0 : ((Lanes<int8_t>::Of)a)[i / 16 * 16 + place % 16];
  }
  return (__m512i)out;
}

static Lanes<float>::Of _mm512_cvtph_ps(__m256i a) {
  Lanes<float>::Of out;
  for (int i = 0; i < 16; i++) {
    const int bits = ((Lanes<uint16_t, 32>::Of)a)[i], exponent = bits >> 10 & 31, fraction = bits & 1023;
    out[i] = std::ldexp(exponent ? fraction + 1024 : fraction, std::max(exponent, 1) - 25) * (bits >> 15 ? -1 : 1);
  }
  return out;
}

static int byte_product(__m512i a, __m512i b, int i) { return ((Lanes<uint8_t>::Of)a)[i] * ((Lanes<int8_t>::Of)b)[i]; }

static __m512i _mm512_maddubs_epi16(__m512i a, __m512i b) {
  Lanes<int16_t>::Of out;
  for (int i = 0; i < 32; i++) out[i] = std::clamp(byte_product(a, b, 2 * i) + byte_product(a, b, 2 * i + 1), -32768, 32767);
  return (__m512i)out;
}

static __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
  Lanes<int32_t>::Of out{};
  for (int i = 0; i < 32; i++) out[i / 2] += ((Lanes<int16_t>::Of)a)[i] * ((Lanes<int16_t>::Of)b)[i];
  return (__m512i)out;
}

static __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i a, __m512i b) {
  auto out = (Lanes<int32_t>::Of)sums;
  for (int i = 0; i < 64; i++) out[i / 4] += byte_product(a, b, i);
  return (__m512i)out;
}
