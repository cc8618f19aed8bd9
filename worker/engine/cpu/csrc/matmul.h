// Products with prepacked weights. packing.py lays a matrix out as [panel][depth / DEPTH][2 vectors], so that each
// thread reads its share of memory once, from front to back.
#pragma once
#include "team.h"

struct Matrix {
  const void* weights;
  const float* scales;  // One for each output; null unless the weights are int8.
  const float* bias;
  int64_t rows, outputs, depth;  // `outputs` is `rows` padded to whole panels.
};

template <class Weight>
__attribute__((noinline)) void multiply_tile(Floats (*result)[2], int rows, const Operand* x, int64_t depth,
                                             const Weight* panel, Prefetch next) {
  with_rows(rows, [&](auto count) {
    Tile<count()> sums;
    sums.accumulate(x, depth, panel, panel + LANES * DEPTH, PANEL * DEPTH, depth / DEPTH, next);
    sums.each_row([&](int row, Floats left, Floats right) { result[row][0] = left, result[row][1] = right; });
  });
}

template <class Weight, class Write>
void multiply_as(Team& team, const Matrix& matrix, const Operand* x, int64_t rows, Write write) {
  const int64_t tiles = blocks_of(MAX_ROWS, rows), panel_size = PANEL * matrix.depth;
  const int64_t panel_bytes = panel_size * sizeof(Weight), step_bytes = PANEL * DEPTH * sizeof(Weight);
  team.distribute(matrix.outputs / PANEL * tiles, [&](int64_t item) {
    const int64_t column = item / tiles * PANEL, tile = item % tiles;
    const int64_t first = rows * tile / tiles, count = rows * (tile + 1) / tiles - first;
    const Weight* panel = static_cast<const Weight*>(matrix.weights) + item / tiles * panel_size;
    // Each tile fetches its part of the next panel, so that memory and arithmetic are both busy all the time.
    // A lone tile reads without a pause, and the processor's own prefetching does that better.
    const int64_t ahead = tiles == 1 ? 0 : panel_bytes + panel_bytes * tile / tiles;
    const char* next = reinterpret_cast<const char*>(panel) + ahead;
    Floats sums[MAX_ROWS][2];
    multiply_tile(sums, count, x + first * matrix.depth, matrix.depth, panel,
                  {next, next + 64, blocks_of(tiles, step_bytes)});
    for (int row = 0; row < count; row++) {
      for (int half = 0; half < 2; half++) {
        if (matrix.scales) sums[row][half] *= load(matrix.scales + column + half * LANES);
        if (matrix.bias) sums[row][half] += load(matrix.bias + column + half * LANES);
      }
      write(first + row, column, sums[row][0], sums[row][1]);
    }
  });
}

// Calls write(row, first column, left vector, right vector) for this thread's share of x . matrix^T.
template <class Write>
void multiply(Team& team, const Matrix& matrix, const Operand* x, int64_t rows, Write write) {
  if (matrix.scales) return multiply_as<int8_t>(team, matrix, x, rows, write);
  multiply_as<Stored>(team, matrix, x, rows, write);
}

inline void multiply_into(Team& team, const Matrix& matrix, const Operand* x, int64_t rows, float* out) {
  multiply(team, matrix, x, rows, [&](int64_t row, int64_t column, Floats left, Floats right) {
    store(out + row * matrix.outputs + column, left);
    store(out + row * matrix.outputs + column + LANES, right);
  });
}

// Lays out the rows that begin at `starts`, four bytes of each in turn. `packed` is zeroed, which pads the last panel.
inline void pack_rows(Team& team, const char* const* starts, int64_t rows, int64_t row_bytes, char* packed) {
  team.distribute(blocks_of(PANEL, rows), [&](int64_t panel) {
    const int64_t count = std::min<int64_t>(PANEL, rows - panel * PANEL);
    char* out = packed + panel * PANEL * row_bytes;
    for (int64_t at = 0; at < row_bytes; at += 4)
      for (int64_t row = 0; row < count; row++) memcpy(out + at * PANEL + row * 4, starts[panel * PANEL + row] + at, 4);
  });
}

// One row of the matrix as it was before packing. Tied embeddings are read this way, so they need no copy.
inline void read_row(const Matrix& matrix, int64_t row, float* out) {
  const int64_t start = row / PANEL * PANEL * matrix.depth + row % PANEL / LANES * LANES * DEPTH, lane = row % LANES;
  for (int64_t k = 0; k < matrix.depth; k++) {
    const int64_t at = start + k / DEPTH * PANEL * DEPTH;
    out[k] = matrix.scales
                 ? static_cast<const int8_t*>(matrix.weights)[at + k % DEPTH * LANES + lane] * matrix.scales[row]
                 : to_float(static_cast<const Stored*>(matrix.weights)[at + lane * DEPTH + k % DEPTH]);
  }
}
