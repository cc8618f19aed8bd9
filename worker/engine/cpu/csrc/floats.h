// Floating-point weights. A panel lies as [depth / DEPTH_OF][output][DEPTH_OF].
#pragma once
#include "matrix.h"

// X is the type in which the activations are multiplied.
template <class Weight, class X>
struct FloatFormat {
  static constexpr int STEP = DEPTH_OF<Weight>;

  static constexpr WeightFormat named(const char* name) {
    return {name, sizeof(X), std::is_same_v<X, Operand>, convert, copy, multiply, read_row};
  }

  static X* row_at(const Matrix& matrix, Place at) { return reinterpret_cast<X*>(at.tile) + at.row * matrix.depth; }

  static void convert(const Matrix& matrix, const Operand* x, Place place) {
    if constexpr (std::is_same_v<X, Operand>) std::copy_n(x, matrix.depth, row_at(matrix, place));
    else std::transform(x, x + matrix.depth, row_at(matrix, place), [](Operand value) { return to_float(value); });
  }

  static void copy(const Matrix& matrix, Place from, Place to) {
    std::copy_n(row_at(matrix, from), matrix.depth, row_at(matrix, to));
  }

  static void multiply(Sums* result, const Matrix& matrix, int64_t panel, const char* x, const RowTile& tile) {
    const Weight* weights = static_cast<const Weight*>(matrix.weights) + panel * PANEL * matrix.depth;
    const int64_t parts = blocks_of(MAX_ROWS, tile.count), passes = tile.tiles * parts;
    const int64_t panel_bytes = PANEL * matrix.depth * sizeof(Weight), step_bytes = PANEL * STEP * sizeof(Weight);
    for (int64_t number = 0; number < parts; number++) {
      const RowTile part(tile.count, parts, number);
      // Each pass fetches its share of the next panel, so that memory and arithmetic are both busy all the time.
      // A lone pass reads without a pause, and the processor's own prefetching does that better.
      const int64_t ahead = passes == 1 ? 0 : panel_bytes + panel_bytes * (tile.number * parts + number) / passes;
      const char* next = reinterpret_cast<const char*>(weights) + ahead;
      in_registers(result + part.first, part.count, reinterpret_cast<const X*>(x) + part.first * matrix.depth,
                   matrix.depth, weights, {next, next + 64, blocks_of(passes, step_bytes)});
    }
  }

  static __attribute__((noinline)) void in_registers(Sums* result, int rows, const X* x, int64_t depth,
                                                     const Weight* panel, Prefetch next) {
    with_rows(rows, [&](auto count) {
      Tile<count()> sums;
      sums.accumulate(x, depth, panel, panel + LANES * STEP, PANEL * STEP, depth / STEP, next);
      sums.each_row([&](int row, Floats left, Floats right) { result[row][0] = left, result[row][1] = right; });
    });
  }

  static void read_row(const Matrix& matrix, int64_t row, float* out) {
    const Weight* panel = static_cast<const Weight*>(matrix.weights) + row / PANEL * PANEL * matrix.depth;
    for (int64_t k = 0; k < matrix.depth; k++) {
      const Weight* step = panel + k / STEP * PANEL * STEP;
      if constexpr (STEP == 2) out[k] = to_float(step[row % PANEL * STEP + k % STEP]);
      else out[k] = widen(step + row % PANEL / LANES * LANES)[row % LANES];
    }
  }
};

// Lays out rows of bfloat16 or float values, four bytes of each in turn. `packed` is zeroed, which pads the last panel.
inline void pack_rows(Team& team, const char* weight, int64_t rows, int64_t row_bytes, char* packed) {
  team.distribute(blocks_of(PANEL, rows), [&](int64_t panel) {
    const int64_t count = std::min<int64_t>(PANEL, rows - panel * PANEL), start = panel * PANEL * row_bytes;
    for (int64_t at = 0; at < row_bytes; at += 4)
      for (int64_t row = 0; row < count; row++)
        std::memcpy(packed + start + at * PANEL + row * 4, weight + start + row * row_bytes + at, 4);
  });
}
