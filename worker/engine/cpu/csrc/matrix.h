// A packed matrix is a row of panels, each of PANEL outputs, so that a thread reads its share of memory once, from
// front to back. What lies inside a panel is up to the matrix's format.
#pragma once
#include "lora.h"
#include "team.h"

struct Matrix {
  const void* weights;
  const float* bias;
  const int32_t* order;          // Null, or for each column the input that it multiplies.
  const Lora* adapters;          // One for each of the model's, if `max_rank` is not 0.
  int64_t format;                // A row of FORMATS.
  int64_t rows, outputs, depth;  // `outputs` is `rows` padded to whole panels.
  int64_t group, zero, has_offsets, scale_bytes;  // As Format in quantized/blocks.py has them.
  int64_t max_rank;

  int64_t panels() const { return outputs / PANEL; }
  int64_t width() const { return blocks_of(LANES, rows) * LANES; }
  int64_t padded_depth() const { return blocks_of(group, depth) * group; }
};

// Activations are multiplied a tile of rows at a time. The tiles of a product are as nearly equal as can be.
constexpr int TILE_ROWS = 4 * MAX_ROWS;

struct RowTile {
  RowTile(int64_t rows, int64_t tiles, int64_t number)
      : first(rows * number / tiles), count(rows * (number + 1) / tiles - first), number(number), tiles(tiles) {}

  int64_t first, count, number, tiles;
};

// Where one row of activations lies: in a tile of `rows`, which starts at `tile`.
struct Place {
  char* tile;
  int64_t row, rows;
};

// One row's results for a panel.
using Sums = Floats[2];

struct WeightFormat {
  const char* name;
  // The bytes that an activation takes at most, in the form that this format multiplies.
  int64_t input_bytes;
  // If so, that form is rows of Operands, which need not be converted.
  bool takes_operands;
  // Writes `x` in that form.
  void (*convert)(const Matrix&, const Operand* x, Place);
  void (*copy)(const Matrix&, Place from, Place to);
  void (*multiply)(Sums* result, const Matrix&, int64_t panel, const char* tile, const RowTile&);
  // One row of the matrix as it was before packing. Tied embeddings are read this way, so they need no copy.
  void (*read_row)(const Matrix&, int64_t row, float* out);
};
