// Block-scaled weights of 2 to 8 bits, multiplied with activations in int8. quantized/layout.py describes a panel.
//
// Each row of activations is quantised alone, with a scale for each of the matrix's groups. Within a group the sums are
// integers, and the groups are added in order. So a row's results do not depend on the other rows.
#pragma once
#include "integers.h"
#include "matrix.h"

constexpr int SLICE = 32, MAX_GROUP = 256;

// BLOCK is the number of weights that share an integer multiplier, or 0 if there are none. With IS_MXFP4, each
// code is looked up as a whole number of five bits, whose zero is FLOAT_CODE_ZERO, and all else is as for Q5_0.
template <int BITS, int BLOCK, bool IS_MXFP4 = false>
class BlockFormat {
 public:
  static constexpr WeightFormat named(const char* name) { return {name, 2, false, convert, copy, multiply, read_row}; }

 private:
  static constexpr int LOW_BITS = BITS == 8 ? 8 : BITS >= 4 ? 4 : 2, HIGH_BITS = BITS - LOW_BITS;
  static constexpr int SLICE_BYTES = BITS * PANEL * 4, STEPS = SLICE / 4;
  static constexpr int RUN = BLOCK ? BLOCK : SLICE, RUNS = SLICE / RUN;
  // The vectors of outputs whose unpacked slice is held in registers while the rows pass by.
  static constexpr int HELD = LANES == 16 ? 2 : 1;
  static constexpr int PREFETCH_BYTES = 8192;
  using RunDot = Dot<BITS + IS_MXFP4, RUN / 4, BLOCK != 0>;

  // Where the parts of a group begin, in a panel and in a tile of activations. A tile's group is [slice][row][SLICE]
  // values, and then a summary of each row: its scale, and its sum as a float, or each block's sum in 16 bits.
  struct Layout {
    explicit Layout(const Matrix& matrix) {
      const int64_t blocks = BLOCK ? matrix.group / RUN : 0, copies = 1 + matrix.has_offsets;
      offsets = PANEL * matrix.scale_bytes, multipliers = offsets * copies;
      offset_multipliers = multipliers + matrix.has_offsets * blocks * PANEL;
      codes = multipliers + copies * blocks * PANEL, size = codes + matrix.group / SLICE * SLICE_BYTES;
      groups = blocks_of(matrix.group, matrix.depth), summary_bytes = BLOCK ? 4 + 2 * blocks : 8;
    }
    int64_t offsets, multipliers, offset_multipliers, codes, size, groups, summary_bytes;
  };

  // Q4_0, Q5_0, Q8_0, MXFP4. A group is one slice, so its products go straight into the result. The summary holds
  // -zero times the row's sum, as an integer, in place of that sum.
  static INLINE bool is_simple(const Matrix& matrix) {
    return IS_MXFP4 || (!BLOCK && matrix.group == SLICE && !matrix.has_offsets);
  }

  static INLINE int64_t zero_of(const Matrix& matrix) { return IS_MXFP4 ? FLOAT_CODE_ZERO : matrix.zero; }

  static void convert(const Matrix& matrix, const Operand* x, Place place) {
    auto [tile, row, rows] = place;
    const Layout layout(matrix);
    const int64_t group = matrix.group;
    for (int64_t start = 0; start < matrix.depth; start += group, tile += rows * (group + layout.summary_bytes)) {
      float values[MAX_GROUP];
      const int64_t count = std::min(group, matrix.depth - start);
      if (matrix.order) for (int64_t i = 0; i < count; i++) values[i] = to_float(x[matrix.order[start + i]]);
      else for (int64_t i = 0; i < count; i++) values[i] = to_float(x[start + i]);
      for (int64_t i = count; i < group; i++) values[i] = 0;

      char* summary = tile + rows * group + row * layout.summary_bytes;
      // Each value may round up by a half.
      const float scale = peak_of(values, group) / (SUM_LIMIT - SHARED_STEPS<BITS>);
      const float inverse = scale > 1e-30f ? 1 / scale : 0;
      Floats sums{};
      for (int64_t i = 0; i < group; i += LANES) {
        const float SHIFT = 12582912.f;  // Adding 1.5 * 2^23 rounds to an integer, which lands in the low bits.
        const Floats shifted = load(values + i) * inverse + SHIFT;
        store(tile + (i / SLICE * rows + row) * SLICE + i % SLICE, __builtin_convertvector((Ints)shifted, Bytes));
        sums += shifted - SHIFT;
        if (BLOCK && (i + LANES) % RUN == 0) store(summary + 4 + i / RUN * 2, int16_t(sum_of(sums))), sums = Floats{};
      }
      store(summary, scale);
      if (is_simple(matrix)) store(summary + 4, int32_t(-zero_of(matrix) * sum_of(sums)));
      else if (!BLOCK) store(summary + 4, sum_of(sums));
    }
  }

  static void copy(const Matrix& matrix, Place from, Place to) {
    const Layout layout(matrix);
    const auto copy_part = [&](int64_t bytes) {
      std::memcpy(to.tile + to.row * bytes, from.tile + from.row * bytes, bytes);
      from.tile += from.rows * bytes, to.tile += to.rows * bytes;
    };
    for (int64_t group = 0, slices = matrix.group / SLICE; group < layout.groups; group++) {
      for (int64_t slice = 0; slice < slices; slice++) copy_part(SLICE);
      copy_part(layout.summary_bytes);
    }
  }

  // The size that must fit SUM_LIMIT. Among values that share a 16-bit sum, it is the total of the positive ones or of
  // the negative ones, whichever is larger: (sum of |x| + |sum of x|) / 2. Comparing as integers keeps a NaN.
  static INLINE float peak_of(const float* values, int64_t count) {
    const auto size = [](Floats value) { return (Floats)((Ints)value & 0x7fffffff); };
    const auto larger = [](Floats a, Floats b) { return (Floats)((Ints)a > (Ints)b ? (Ints)a : (Ints)b); };
    Floats peak{};
    for (int64_t i = 0; i < count; i += LANES) {
      Floats sum = load(values + i), sizes = size(sum);
      if constexpr (SHARED_STEPS<BITS> == 2) {
        const Floats next = LANES == 4 ? load(values + (i ^ 4)) : partners_of<4 % LANES>(sum);
        sum += next, sizes += size(next);
      }
      peak = larger(peak, size(sizes + partners_of<1>(sizes) + size(sum + partners_of<1>(sum))));
    }
    return reduce(peak, larger) / 2;
  }

  // Step `step` of a plane of WIDTH bits, moved up by SHIFT bits. `words` is its first, for a vector of outputs.
  template <int WIDTH, int SHIFT>
  static INLINE Bits plane(const char* words, int step) {
    const Bits word = load<Bits>(words + step % WIDTH * PANEL * 4);
    const int at = step / WIDTH * WIDTH;
    return (at >= SHIFT ? word >> (at - SHIFT) : word << (SHIFT - at)) & 0x01010101u * ((1 << WIDTH) - 1) << SHIFT;
  }

  static INLINE Bits codes_at(const char* slice, int half, int step) {
    const char* words = slice + half * LANES * 4;
    if constexpr (IS_MXFP4) return look_up_floats(plane<LOW_BITS, 0>(words, step));
    else if constexpr (HIGH_BITS == 0) return plane<LOW_BITS, 0>(words, step);
    else return plane<LOW_BITS, 0>(words, step) | plane<HIGH_BITS, LOW_BITS>(words + LOW_BITS * PANEL * 4, step);
  }

  static INLINE Ints pair_at(const char* multipliers, int64_t pair, int half) {
    return widen_pairs(multipliers + (pair * PANEL + half * LANES) * 2);
  }

  static INLINE Ints multiplier_at(const char* multipliers, int64_t block, int half) {
    const Ints pair = pair_at(multipliers, block / 2, half);
    return block % 2 ? high_halves(pair) : low_halves(pair);
  }

  struct Scales {
    INLINE Scales(const Matrix& matrix, const Layout& layout, const char* group) {
      const auto read = [&](const char* from, int half) {
        if constexpr (IS_MXFP4) return halved_powers(from + half * LANES);
        if (matrix.scale_bytes == 4) return load(from + half * LANES * 4);
        return widen(reinterpret_cast<const float16*>(from) + half * LANES);
      };
      for (int half = 0; half < 2; half++) {
        scale[half] = read(group, half);
        offset[half] = matrix.has_offsets ? read(group + layout.offsets, half) : scale[half] * float(-zero_of(matrix));
      }
    }

    // `products` sums codes times activations, and `sums` the activations alone, each with its multipliers.
    INLINE void add_to(Floats& result, int half, Ints products, Floats sums, const char* summary) const {
      Floats value = offset[half] * sums;
      pin(value);  // The compiler could fuse either product with the sum, and must choose alike for every row.
      result += (__builtin_convertvector(products, Floats) * scale[half] + value) * load<float>(summary);
    }

    Floats scale[2], offset[2];
  };

  // A few rows wait for memory. The processor's own prefetcher then adds a quarter to the speed, but it follows only
  // cache lines that are first read in order.
  static INLINE void fetch(const char* from, int64_t bytes, int rows) {
#pragma GCC unroll 16
    for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(from + PREFETCH_BYTES + at, 0, 2);
    if (rows > 4) return;
#pragma GCC unroll 16
    for (int64_t at = 0; at < bytes; at += 64) (void)*static_cast<const volatile char*>(from + at);
  }

  // Calls take(row, half, products) for one slice. Its weights are unpacked once for all the rows.
  template <class Take>
  static INLINE void multiply_slice(const char* slice, const char* multipliers, int64_t first_block, const char* x,
                                    int rows, Take take) {
    fetch(slice, SLICE_BYTES, rows);
#pragma GCC unroll 2
    for (int first = 0; first < 2; first += HELD) {
      Bits weights[HELD][STEPS];
      Ints factors[HELD][RUNS] = {};
#pragma GCC unroll 2
      for (int held = 0; held < HELD; held++) {
#pragma GCC unroll 8
        for (int step = 0; step < STEPS; step++) weights[held][step] = codes_at(slice, first + held, step);
#pragma GCC unroll 2
        for (int run = 0; run < RUNS && BLOCK; run++)
          factors[held][run] = RunDot::prepare(multiplier_at(multipliers, first_block + run, first + held));
      }
      for (int row = 0; row < rows; row++) {
        RunDot dots[HELD][RUNS];
        Ints totals[HELD] = {};
#pragma GCC unroll 8
        for (int step = 0; step < STEPS; step++) {
          const Ints four = broadcast(x + row * SLICE + step * 4);
          const int run = step * 4 / RUN;
#pragma GCC unroll 2
          for (int held = 0; held < HELD; held++)
            dots[held][run].add(step % (RUN / 4), totals[held], weights[held][step], four, factors[held][run]);
        }
#pragma GCC unroll 2
        for (int held = 0; held < HELD; held++) take(row, first + held, totals[held]);
      }
    }
  }

  static void multiply(Sums* __restrict result, const Matrix& matrix, int64_t panel, const char* x,
                       const RowTile& tile) {
    const Layout layout(matrix);
    const int rows = tile.count, slices = matrix.group / SLICE;
    const char* group = static_cast<const char*>(matrix.weights) + panel * layout.groups * layout.size;
    Ints products[TILE_ROWS][2];
    for (int row = 0; row < rows; row++)
      for (int half = 0; half < 2; half++) result[row][half] = Floats{}, products[row][half] = Ints{};
    for (int64_t left = layout.groups; left > 0; left--) {
      fetch(group, layout.codes, rows);
      const char *codes = group + layout.codes, *summaries = x + rows * matrix.group;
      if (is_simple(matrix)) {
        const Scales scales(matrix, layout, group);
        multiply_slice(codes, nullptr, 0, x, rows, [&](int row, int half, Ints own) {
          const Floats products = __builtin_convertvector(own + broadcast(summaries + row * 8 + 4), Floats);
          result[row][half] += products * (scales.scale[half] * load<float>(summaries + row * 8));
        });
      } else {
        for (int slice = 0; slice < slices; slice++)
          multiply_slice(codes + slice * SLICE_BYTES, group + layout.multipliers, slice * RUNS,
                         x + slice * rows * SLICE, rows,
                         [&](int row, int half, Ints own) { products[row][half] += own; });
        finish_group(result, products, matrix, layout, group, summaries, rows);
      }
      group += layout.size, x = summaries + rows * layout.summary_bytes;
    }
  }

  // Moves a group's integer sums into `result`, and leaves zeros for the next.
  static INLINE void finish_group(Sums* __restrict result, Ints (*products)[2], const Matrix& matrix,
                                  const Layout& layout, const char* group, const char* summary, int rows) {
    const Scales scales(matrix, layout, group);
    const int pairs = BLOCK ? matrix.group / RUN / 2 : 0;
    Ints multipliers[MAX_GROUP / RUN / 2][2];
    for (int pair = 0; pair < pairs; pair++)
      for (int half = 0; half < 2; half++)
        multipliers[pair][half] = pair_at(group + layout.offset_multipliers, pair, half);
    for (int row = 0; row < rows; row++, summary += layout.summary_bytes) {
      Ints sums[2] = {};
      for (int pair = 0; pair < pairs; pair++)
        for (int half = 0; half < 2; half++)
          sums[half] += multiply_halves(multipliers[pair][half], broadcast(summary + 4 + pair * 4));
      for (int half = 0; half < 2; half++) {
        const Floats sum = BLOCK ? __builtin_convertvector(sums[half], Floats) : splat(load<float>(summary + 4));
        scales.add_to(result[row][half], half, products[row][half], sum, summary);
        products[row][half] = Ints{};
      }
    }
  }

  static void read_row(const Matrix& matrix, int64_t row, float* out) {
    const Layout layout(matrix);
    const char* group = static_cast<const char*>(matrix.weights) + row / PANEL * layout.groups * layout.size;
    const int half = row % PANEL / LANES, lane = row % LANES;
    for (int64_t start = 0; start < matrix.depth; start += matrix.group, group += layout.size) {
      const Scales scales(matrix, layout, group);
      for (int64_t i = 0; i < matrix.group; i += 4) {
        const uint32_t codes = codes_at(group + layout.codes + i / SLICE * SLICE_BYTES, half, i % SLICE / 4)[lane];
        float scale = scales.scale[half][lane], offset = scales.offset[half][lane];
        if (BLOCK) {
          scale *= multiplier_at(group + layout.multipliers, i / RUN, half)[lane];
          offset *= multiplier_at(group + layout.offset_multipliers, i / RUN, half)[lane];
        }
        for (int64_t byte = 0, k = start + i; byte < 4 && k < matrix.depth; byte++, k++)
          out[matrix.order ? matrix.order[k] : k] = scale * (codes >> 8 * byte & 0xff) + offset;
      }
    }
  }
};
