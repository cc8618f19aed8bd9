// Products with packed weights, in any of their formats.
#pragma once
#include <initializer_list>

#include "blocks.h"
#include "floats.h"

// The names are those of Format.name in quantized/blocks.py. A new format is a new row.
// Not `inline`: all the builds that a process loads would then share the first one's table.
constexpr WeightFormat FORMATS[] = {
    FloatFormat<bfloat16, Operand>::named("bf16"),
    FloatFormat<float16, float>::named("f16"),
    FloatFormat<float, float>::named("f32"),
    BlockFormat<4, 0>::named("q4"),
    BlockFormat<5, 0>::named("q5"),
    BlockFormat<8, 0>::named("q8"),
    BlockFormat<2, 16>::named("q2/16"),
    BlockFormat<3, 16>::named("q3/16"),
    BlockFormat<4, 32>::named("q4/32"),
    BlockFormat<5, 32>::named("q5/32"),
    BlockFormat<6, 16>::named("q6/16"),
    BlockFormat<6, 32>::named("q6/32"),
    BlockFormat<4, 0, true>::named("mxfp4"),
};

using Matrices = std::initializer_list<const Matrix*>;

inline const WeightFormat& format_of(const Matrix& matrix) { return FORMATS[matrix.format]; }
inline int64_t input_row_bytes(const Matrix& matrix) { return matrix.padded_depth() * format_of(matrix).input_bytes; }

// The working memory that a Product of these needs for each row.
inline int64_t converted_bytes(Matrices matrices) {
  int64_t bytes = 0;
  for (const Matrix* matrix : matrices) bytes += format_of(*matrix).convert ? input_row_bytes(*matrix) : 0;
  return bytes;
}

// x . matrix^T + bias, for up to three matrices that read the same rows. The whole team makes one, and runs it once.
class Product {
 public:
  Product(Team& team, Matrices matrices, const Operand* x, int64_t rows, char* memory)
      : team(team), rows(rows), tiles(blocks_of(TILE_ROWS, rows)) {
    const char* start = memory;
    for (const Matrix* matrix : matrices) {
      const char* input = reinterpret_cast<const char*>(x);
      if (count && takes_the_same(*parts[count - 1].matrix, *matrix)) {
        input = parts[count - 1].input;
      } else if (format_of(*matrix).convert) {
        convert(*matrix, x, memory);
        input = memory, memory += rows * input_row_bytes(*matrix);
      }
      parts[count++] = {matrix, input};
    }
    if (memory != start) team.barrier();
  }

  // Writes the results side by side. Each is padded to whole vectors, not panels.
  void into(float* out, int64_t stride) {
    int64_t panels = 0;
    for (int index = 0; index < count; index++) panels += parts[index].matrix->outputs / PANEL;
    team.distribute(panels * tiles, [&](int64_t task) {
      const Part* part = parts;
      int64_t panel = task / tiles, start = 0;
      for (; panel >= part->matrix->outputs / PANEL; part++)
        panel -= part->matrix->outputs / PANEL, start += part->matrix->rows;
      const RowTile tile(rows, tiles, task % tiles);
      Sums sums[TILE_ROWS];
      multiply(sums, *part, panel, tile);
      each_vector(*part, panel, tile, [&](int row, int half, int64_t column) {
        store(out + (tile.first + row) * stride + start + column, sums[row][half]);
      });
    });
  }

  // For two matrices of one shape: calls write(row, column, a vector of the first's results, the same of the second's).
  template <class Write>
  void in_pairs(Write write) {
    team.distribute(parts[0].matrix->outputs / PANEL * tiles, [&](int64_t task) {
      const RowTile tile(rows, tiles, task % tiles);
      Sums sums[2][TILE_ROWS];
      for (int index = 0; index < 2; index++) multiply(sums[index], parts[index], task / tiles, tile);
      each_vector(parts[0], task / tiles, tile, [&](int row, int half, int64_t column) {
        write(tile.first + row, column, sums[0][row][half], sums[1][row][half]);
      });
    });
  }

 private:
  struct Part {
    const Matrix* matrix;
    const char* input;
  };

  // Must compare every field that `convert` reads.
  static bool takes_the_same(const Matrix& a, const Matrix& b) {
    return a.format == b.format && a.group == b.group && a.order == b.order && a.zero == b.zero
           && a.has_offsets == b.has_offsets;
  }

  void convert(const Matrix& matrix, const Operand* x, char* out) const {
    for (Range mine = team.share(rows); mine.begin < mine.end; mine.begin++) {
      const RowTile tile(rows, tiles, ((mine.begin + 1) * tiles - 1) / rows);
      format_of(matrix).convert(matrix, x + mine.begin * matrix.depth, out + tile.first * input_row_bytes(matrix),
                                mine.begin - tile.first, tile.count);
    }
  }

  static void multiply(Sums* sums, const Part& part, int64_t panel, const RowTile& tile) {
    const Matrix& matrix = *part.matrix;
    format_of(matrix).multiply(sums, matrix, panel, part.input + tile.first * input_row_bytes(matrix), tile);
    for (int row = 0; row < tile.count && matrix.bias; row++)
      for (int half = 0; half < 2; half++) sums[row][half] += load(matrix.bias + panel * PANEL + half * LANES);
  }

  template <class Body>
  static INLINE void each_vector(const Part& part, int64_t panel, const RowTile& tile, Body body) {
    const int halves = panel * PANEL + LANES < part.matrix->rows ? 2 : 1;
    for (int row = 0; row < tile.count; row++)
      for (int half = 0; half < halves; half++) body(row, half, panel * PANEL + half * LANES);
  }

  Team& team;
  const int64_t rows, tiles;
  Part parts[3];
  int count = 0;
};
