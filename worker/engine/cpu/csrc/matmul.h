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

// The working memory that a Product of these needs for each row. `is_gathered` says that its Input has places.
inline int64_t product_bytes(Matrices matrices, bool is_gathered = false) {
  int64_t bytes = 0;
  for (const Matrix* matrix : matrices) {
    if (matrix->rows && (is_gathered || !format_of(*matrix).takes_operands)) bytes += input_row_bytes(*matrix);
    bytes += matrix->max_rank * sizeof(float);
  }
  return bytes;
}

// A run of rows that go through one expert. Its tiles follow those of the group before it.
struct Group {
  int64_t expert, first, count, first_tile;

  int64_t tiles() const { return blocks_of(TILE_ROWS, count); }
};

struct Input {
  const Operand* x;
  int64_t rows;
  const int32_t* adapters = nullptr;           // Null, or for each row its adapter's number or -1.
  const std::vector<Group>* groups = nullptr;  // Null unless the matrices are experts'.
  const int32_t* places = nullptr;             // Null, or [row of x][copies]: the rows that read it.
  int64_t copies = 0;
};

// x . matrix^T + bias, for up to four matrices that read the same rows. Any that has no rows is passed over. The whole
// team makes one, and runs it once.
class Product {
 public:
  Product(Team& team, Matrices matrices, const Input& input, char* memory)
      : team(team), input(input), whole{0, 0, input.rows, 0} {
    const bool has_groups = input.groups && input.rows;
    groups = has_groups ? input.groups->data() : &whole, num_groups = has_groups ? input.groups->size() : 1;
    const char* start = memory;
    for (const Matrix* matrix : matrices) {
      if (!matrix->rows) continue;
      Part& part = parts[count] = {matrix, reinterpret_cast<const char*>(input.x), nullptr};
      if (count && takes_the_same(*parts[count - 1].matrix, *matrix)) {
        part.x = parts[count - 1].x;
      } else if (input.places || !format_of(*matrix).takes_operands) {
        convert(*matrix, memory);
        part.x = memory, memory += input.rows * input_row_bytes(*matrix);
      }
      if (input.adapters && matrix->max_rank) {
        project_low(*matrix, part.low = reinterpret_cast<float*>(memory));
        memory += input.rows * matrix->max_rank * sizeof(float);
      }
      count++;
    }
    if (memory != start) team.barrier();
  }

  // Calls write(row, column, a vector of results). The matrices' results lie side by side, each as wide as its `width`.
  template <class Write>
  void each(Write write) {
    int64_t panels = 0;
    for (int index = 0; index < count; index++) panels += parts[index].matrix->panels();
    distribute(panels, [&](const Group& group, int64_t panel, const RowTile& tile) {
      const Part* part = parts;
      int64_t start = 0;
      for (; panel >= part->matrix->panels(); part++) panel -= part->matrix->panels(), start += part->matrix->width();
      Sums sums[TILE_ROWS];
      multiply(sums, *part, group, panel, tile);
      each_result(*part, panel, tile, [&](int row, int half, int64_t column) {
        write(group.first + tile.first + row, start + column, sums[row][half]);
      });
    });
  }

  void into(float* out, int64_t stride) {
    each([=](int64_t row, int64_t column, Floats sums) { store(out + row * stride + column, sums); });
  }

  // For two matrices of one shape: calls write(row, column, a vector of the first's results, the same of the second's).
  template <class Write>
  void in_pairs(Write write) {
    distribute(parts[0].matrix->panels(), [&](const Group& group, int64_t panel, const RowTile& tile) {
      Sums sums[2][TILE_ROWS];
      for (int index = 0; index < 2; index++) multiply(sums[index], parts[index], group, panel, tile);
      each_result(parts[0], panel, tile, [&](int row, int half, int64_t column) {
        write(group.first + tile.first + row, column, sums[0][row][half], sums[1][row][half]);
      });
    });
  }

 private:
  struct Part {
    const Matrix* matrix;
    const char* x;
    float* low;  // Null, or [row][max_rank]: each row times its adapter's `down`.
  };

  // Must compare every field that `convert` reads.
  static bool takes_the_same(const Matrix& a, const Matrix& b) {
    return a.format == b.format && a.group == b.group && a.order == b.order && a.zero == b.zero
           && a.has_offsets == b.has_offsets;
  }

  // The last group whose `field` is at most `value`.
  const Group& group_at(int64_t Group::*field, int64_t value) const {
    return std::partition_point(groups, groups + num_groups, [=](const Group& one) { return one.*field <= value; })[-1];
  }

  // A panel's tiles follow one another, so that it is read from memory once.
  template <class Body>
  INLINE void distribute(int64_t panels, Body body) {
    const Group& last = groups[num_groups - 1];
    team.distribute(panels * (last.first_tile + last.tiles()), [&](int64_t task) {
      const Group& group = group_at(&Group::first_tile, task / panels);
      const int64_t own = task - group.first_tile * panels, tiles = group.tiles();
      body(group, own / tiles, RowTile(group.count, tiles, own % tiles));
    });
  }

  Place place_of(int64_t row, char* out, int64_t row_bytes) const {
    const Group& group = group_at(&Group::first, row);
    const int64_t own = row - group.first;
    const RowTile tile(group.count, group.tiles(), ((own + 1) * group.tiles() - 1) / group.count);
    return {out + (group.first + tile.first) * row_bytes, own - tile.first, tile.count};
  }

  // A row that several experts read is converted once.
  void convert(const Matrix& matrix, char* out) const {
    const int64_t bytes = input_row_bytes(matrix), copies = input.places ? input.copies : 1;
    for (auto [row, end] = team.share(input.rows / copies); row < end; row++) {
      const Place first = place_of(input.places ? input.places[row * copies] : row, out, bytes);
      format_of(matrix).convert(matrix, input.x + row * matrix.depth, first);
      for (int64_t copy = 1; copy < copies; copy++)
        format_of(matrix).copy(matrix, first, place_of(input.places[row * copies + copy], out, bytes));
    }
  }

  void project_low(const Matrix& matrix, float* low) const {
    for (auto [row, end] = team.share(input.rows); row < end; row++)
      if (const int32_t adapter = input.adapters[row]; adapter >= 0)
        matrix.adapters[adapter].project(input.x + row * matrix.depth, matrix.depth, low + row * matrix.max_rank);
  }

  void multiply(Sums* sums, const Part& part, const Group& group, int64_t own_panel, const RowTile& tile) const {
    const Matrix& matrix = *part.matrix;
    const int64_t first = group.first + tile.first, panel = group.expert * matrix.panels() + own_panel;
    format_of(matrix).multiply(sums, matrix, panel, part.x + first * input_row_bytes(matrix), tile);
    for (int row = 0; row < tile.count && matrix.bias; row++)
      for (int half = 0; half < 2; half++) sums[row][half] += load(matrix.bias + panel * PANEL + half * LANES);
    for (int row = 0; row < tile.count && part.low; row++)
      if (const int32_t adapter = input.adapters[first + row]; adapter >= 0)
        matrix.adapters[adapter].add_to(sums[row], panel, part.low + (first + row) * matrix.max_rank);
  }

  template <class Body>
  static INLINE void each_result(const Part& part, int64_t panel, const RowTile& tile, Body body) {
    const int halves = panel * PANEL + LANES < part.matrix->rows ? 2 : 1;
    for (int row = 0; row < tile.count; row++)
      for (int half = 0; half < halves; half++) body(row, half, panel * PANEL + half * LANES);
  }

  Team& team;
  const Input input;
  const Group whole, *groups;
  int64_t num_groups;
  Part parts[4];
  int count = 0;
};
