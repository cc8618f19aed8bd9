// Adjusts a row of logits, and draws a token from it without sorting. drawing.py has the same rules in torch.
#pragma once
#include "simd.h"

struct Draw {
  float temperature, top_p, min_p;
  int32_t top_k;
  uint32_t seed[2];
};

struct Adjustment {
  int32_t row, counts, mask;  // Rows of the logits, the token counts and the masks. The last two may be -1.
  float repetition, frequency, presence;
};

inline void penalize(float* logits, int64_t vocabulary, const Adjustment& rule, const int32_t* counts) {
  for (int64_t start = 0; start < vocabulary; start += 64) {
    const int64_t end = std::min(start + 64, vocabulary);
    int32_t any = 0;
    for (int64_t token = start; token < end; token++) any |= counts[token];
    for (int64_t token = start; any && token < end; token++) {
      float& logit = logits[token];
      if (counts[token]) logit = logit > 0 ? logit / rule.repetition : logit * rule.repetition;
      if (const int32_t uses = counts[token] >> 1) logit -= rule.frequency * uses + rule.presence;
    }
  }
}

inline void forbid(float* logits, int64_t vocabulary, const uint32_t* mask) {
  for (int64_t token = 0; token < vocabulary; token++)
    logits[token] = mask[token / 32] >> token % 32 & 1 ? logits[token] : -INFINITY;
}

INLINE Bits scramble(Bits x) {
  x = (x ^ x >> 16) * 0x7feb352d;
  x = (x ^ x >> 15) * 0x31848bab;
  return x ^ x >> 16;
}

// The first index of the largest value. `size` is a multiple of LANES.
inline int32_t argmax(const float* values, int64_t size) {
  Floats best = splat(-INFINITY);
  Ints where{};
  for (int32_t at = 0; at < size; at += LANES) {
    const Floats value = load(values + at);
    where = value > best ? at + lane_numbers() : where;
    best = maximum(value, best);
  }
  int winner = 0;
  for (int lane = 1; lane < LANES; lane++)
    if (best[lane] > best[winner] || (best[lane] == best[winner] && where[lane] < where[winner])) winner = lane;
  return where[winner];
}

// The sum of measure(weight) over the weights of at least `floor`.
template <class Measure>
INLINE float measure_from(const float* weights, int64_t size, float floor, Measure measure) {
  Floats totals[4] = {};
  for (int64_t at = 0; at < size; at += 4 * LANES) {
    for (int part = 0; part < 4; part++) {
      const Floats weight = load(weights + at + part * LANES);
      totals[part] += weight >= floor ? measure(weight) : Floats{};
    }
  }
  return sum_of(totals[0] + totals[1] + totals[2] + totals[3]);
}

// The highest floor that keeps at least `target`. Positive floats are ordered as their bits are, so this bisects.
template <class Measure>
float highest_floor(const float* weights, int64_t size, float floor, float target, Measure measure) {
  uint32_t low = load<uint32_t>(&floor), high = 0x3f800000;  // The largest weight is 1.
  while (low < high) {
    const uint32_t middle = low + (high - low + 1) / 2;
    if (measure_from(weights, size, load<float>(&middle), measure) >= target) low = middle;
    else high = middle - 1;
  }
  return load<float>(&low);
}

constexpr int64_t padded_vocabulary(int64_t size) { return blocks_of(4 * LANES, size) * 4 * LANES; }

// Returns -1 if the logits hold a NaN or have no finite largest value.
inline int32_t draw_token(const float* logits, int64_t vocabulary, const Draw& draw, float* weights) {
  const int64_t size = padded_vocabulary(vocabulary);
  std::copy(logits, logits + vocabulary, weights);
  std::fill(weights + vocabulary, weights + size, -INFINITY);
  Floats nans{};
  for (int64_t at = 0; at < size; at += LANES) nans = load(weights + at) != load(weights + at) ? splat(1) : nans;
  const int32_t likeliest = argmax(weights, size);
  const float peak = weights[likeliest];
  if (sum_of(nans) > 0 || !std::isfinite(peak)) return -1;
  if (draw.temperature == 0) return likeliest;

  const float sharpness = 1 / draw.temperature;
  for (int64_t at = 0; at < size; at += LANES) store(weights + at, exp_of((load(weights + at) - peak) * sharpness));
  const auto count = [](Floats) { return splat(1); };
  const auto mass = [](Floats weight) { return weight; };
  float floor = 0;
  if (draw.top_k > 0) floor = highest_floor(weights, size, floor, draw.top_k, count);
  if (draw.top_p < 1)
    floor = highest_floor(weights, size, floor, draw.top_p * measure_from(weights, size, floor, mass), mass);
  floor = std::max(floor, draw.min_p);

  for (int32_t at = 0; at < size; at += LANES) {
    const Bits noise = scramble(scramble((Bits)(at + lane_numbers()) ^ draw.seed[0]) ^ draw.seed[1]);
    const Floats uniform = (__builtin_convertvector((Ints)(noise >> 9), Floats) + 0.5f) * 0x1p-23f;
    const Floats weight = load(weights + at);
    store(weights + at, weight >= floor ? weight / -log_of(uniform) : Floats{});
  }
  return argmax(weights, size);
}
