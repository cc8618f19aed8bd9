// What an adapter adds to a product: (x . down^T) . up. Each row of a batch may have another adapter, or none.
#pragma once
#include "elementwise.h"

// packing.py pads a rank with zeros to a multiple of this.
constexpr int RANK_STEP = 4;

struct Lora {
  const float* down;  // [rank][depth]
  const float* up;    // [panel][rank][PANEL]
  int64_t rank;       // 0 if this adapter leaves the matrix alone.

  void project(const Operand* x, int64_t depth, float* low) const {
    for (int64_t first = 0; first < rank; first += RANK_STEP) {
      Floats sums[RANK_STEP] = {};
      each_vector(depth, [&](int64_t i) {
        for (int at = 0; at < RANK_STEP; at++) sums[at] += as_floats(x + i) * load(down + (first + at) * depth + i);
      });
      for (int at = 0; at < RANK_STEP; at++) low[first + at] = sum_of(sums[at]);
    }
  }

  void add_to(Floats (&sums)[2], int64_t panel, const float* low) const {
    Floats left{}, right{};
    for (int64_t at = 0; at < rank; at++) {
      const float* weights = up + (panel * rank + at) * PANEL;
      left += load(weights) * low[at], right += load(weights + LANES) * low[at];
    }
    sums[0] += left, sums[1] += right;
  }
};
