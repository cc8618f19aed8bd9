// What happens to one token's values between the products: norms, activations and rotation.
#pragma once
#include "simd.h"

// Calls body(i) for each vector's first index.
template <class Body>
INLINE void each_vector(int64_t size, Body body) {
  for (int64_t i = 0; i < size; i += LANES) body(i);
}

INLINE Floats as_floats(const float* from) { return load(from); }
INLINE Floats as_floats(const bfloat16* from) {
  return (Floats)(__builtin_convertvector(load<Halves>(from), Bits) << 16);
}

INLINE float sum_of_squares(const float* x, int64_t size) {
  Floats squares{};
  each_vector(size, [&](int64_t i) { squares += load(x + i) * load(x + i); });
  return sum_of(squares);
}

INLINE float rms_factor(const float* x, int64_t size, float epsilon) {
  return 1 / std::sqrt(sum_of_squares(x, size) / size + epsilon);
}

template <class Out>
INLINE void scale_by(float factor, const float* x, int64_t size, Out* out) {
  each_vector(size, [&](int64_t i) { store_as(out + i, load(x + i) * factor); });
}

INLINE void add_scaled(float factor, const float* x, int64_t size, float* sum) {
  each_vector(size, [&](int64_t i) { store(sum + i, load(sum + i) + load(x + i) * factor); });
}

template <class Out>
INLINE void rms_norm(const float* x, const float* weight, int64_t size, float epsilon, Out* out) {
  const float factor = rms_factor(x, size, epsilon);
  each_vector(size, [&](int64_t i) { store_as(out + i, load(x + i) * factor * load(weight + i)); });
}

INLINE float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }
INLINE Floats times_sigmoid(Floats x, Floats gate) { return x / (1.f + exp_of(-gate)); }
INLINE Floats silu(Floats x) { return times_sigmoid(x, x); }

// SiLU, GELU, or with a limit the Clamp of spec.py.
struct Activation {
  int64_t is_gelu;
  float limit, sharpness;

  INLINE Floats operator()(Floats gate, Floats up) const {
    if (limit) {
      gate = gate > limit ? splat(limit) : gate;
      up = up > limit ? splat(limit) : up < -limit ? splat(-limit) : up;
      return times_sigmoid(gate, gate * sharpness) * (up + 1.f);
    }
    // GELU's tanh form is x * sigmoid(2u), so it is a sigmoid gate too.
    return times_sigmoid(gate, is_gelu ? 1.59576912f * (gate + 0.044715f * gate * gate * gate) : gate) * up;
  }
};

struct Rope {
  const float* frequencies;  // [pairs]
  const int32_t* axes;       // Null, or [pairs]: which of a token's coordinates each follows.
  int64_t pairs, interleaved;
  float scale;

  // Writes `pairs` cosines and then `pairs` sines.
  void fill(float* angles, int32_t position, const int32_t* coordinates) const {
    for (int64_t i = 0; i < pairs; i++) {
      const float angle = (axes && coordinates ? coordinates[axes[i]] : position) * frequencies[i];
      angles[i] = std::cos(angle) * scale, angles[pairs + i] = std::sin(angle) * scale;
    }
  }

  INLINE void rotate(float* head, const float* angles) const {
    if (interleaved) rotate_pairs<2>(head, head + 1, angles, angles + pairs);
    else rotate_pairs<1>(head, head + pairs, angles, angles + pairs);
  }

  template <int GAP>
  INLINE void rotate_pairs(float* __restrict a, float* __restrict b, const float* cos, const float* sin) const {
    for (int64_t i = 0, count = pairs; i < count; i++) {
      const float x = a[i * GAP], y = b[i * GAP];
      a[i * GAP] = x * cos[i] - y * sin[i], b[i * GAP] = y * cos[i] + x * sin[i];
    }
  }
};
