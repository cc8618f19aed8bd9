// Attention that reads KV pages in place. Keys lie as [dim / DEPTH][token][DEPTH] and values as
// [token / DEPTH][dim][DEPTH]: each is then a packed matrix, and both products use the inner loop of simd.h.
#pragma once
#include "batch.h"
#include "elementwise.h"

struct Attention {
  Stored* pages;  // [page][kv head][key, value][PAGE * dim]
  int64_t num_pages;
  int64_t heads, kv_heads, dim, window;  // A window of 0 sees everything.
  int64_t has_gate, is_bidirectional;
  int64_t is_reader;                     // Its pages are an earlier layer's, and it has no keys or values to store.
  const float* sinks;                    // Null, or for each head an extra score in the softmax's sum.
  float scale, soft_cap;                 // A cap of 0 is none.

  // A token's row is [queries | keys | values], and any gate follows its own query.
  int64_t query_step() const { return (1 + has_gate) * dim; }
  int64_t query_width() const { return heads * query_step(); }
  int64_t width() const { return query_width() + (is_reader ? 0 : 2 * kv_heads * dim); }
  bool has_the_sizes_of(const Attention& other) const {
    return heads == other.heads && kv_heads == other.kv_heads && dim == other.dim;
  }
  Stored* keys(int64_t page, int64_t head) const { return pages + (page * kv_heads + head) * 2 * PAGE * dim; }
  Stored* values(int64_t page, int64_t head) const { return keys(page, head) + PAGE * dim; }
  int64_t first_visible(const Batch& batch, int64_t token) const {
    return window ? std::max<int64_t>(batch.positions[token] + 1 - std::min(window, batch.max_window), 0) : 0;
  }
  int64_t last_visible(const Batch& batch, int64_t token) const {
    return (is_bidirectional && batch.horizons ? batch.horizons : batch.positions)[token];
  }
};

// Writes one token's keys and values, from its row of [queries | keys | values].
inline void cache_token(const Attention& layer, const Batch& batch, int64_t token, const float* row) {
  const int64_t slot = batch.slots[token], page = slot / PAGE, offset = slot % PAGE;
  // A value shares its lane with the next token's. If that has not come yet, what another request left there must
  // go: its weight will be 0, but 0 x NaN is NaN.
  const bool is_unpaired = DEPTH == 2 && offset % 2 == 0
                           && (token + 1 == batch.num_tokens || batch.slots[token + 1] != slot + 1);
  for (int64_t head = 0; head < layer.kv_heads; head++) {
    const float* key = row + layer.query_width() + head * layer.dim;
    const float* value = key + layer.kv_heads * layer.dim;
    Stored* keys = layer.keys(page, head) + offset * DEPTH;
    Stored* values = layer.values(page, head) + offset / DEPTH * layer.dim * DEPTH + offset % DEPTH;
    for (int64_t d = 0; d < layer.dim; d += LANES) {
      Stored k[LANES], v[LANES];
      store_as(k, load(key + d)), store_as(v, load(value + d));
      for (int i = 0; i < LANES; i += DEPTH) std::memcpy(keys + (d + i) * PAGE, k + i, 4);
      for (int i = 0; i < LANES; i++) values[(d + i) * DEPTH] = v[i];
      for (int i = 0; i < LANES && is_unpaired; i++) values[(d + i) * DEPTH + 1] = 0;
    }
  }
}

// Up to MAX_ROWS queries of one span that share a KV head. They are numbered row * group + head within the group.
struct QueryTile {
  int32_t span, kv_head, first, count;
};

// What attention needs in every layer of a step: its tiles, and working memory for each thread.
class AttentionPlan {
 public:
  void prepare(const Batch& batch, const Attention& layer, const Rows& computed, int threads) {
    const int group = layer.heads / layer.kv_heads;
    rows = computed, tiles.clear();
    for (int span = 0; span < batch.num_spans; span++) {
      const int begin = rows.first_from(batch.span_starts[span]), end = rows.first_from(batch.span_starts[span + 1]);
      for (int head = 0; head < layer.kv_heads; head++)
        for (int first = begin * group; first < end * group; first += MAX_ROWS)
          tiles.push_back({span, head, first, std::min(MAX_ROWS, end * group - first)});
    }
    // The odd multiple of 64 keeps the rows from sharing cache sets.
    stride = (blocks_of(64, batch.table_width * PAGE + PANEL) | 1) * 64;
    scores = score_memory.reserve(threads * MAX_ROWS * stride);
    operands = operand_memory.reserve(threads * MAX_ROWS * (stride + layer.dim));
  }

  Rows rows;
  std::vector<QueryTile> tiles;
  int64_t stride;
  float* scores;
  Operand* operands;

 private:
  Buffer<float> score_memory;
  Buffer<Operand> operand_memory;
};

// score = cap * tanh(score * scale / cap) / scale. The last division is there because `softmax` applies `scale`.
inline void apply_soft_cap(float* scores, int64_t begin, int64_t end, float scale, float cap) {
  for (int64_t at = begin; at < end; at += LANES) {
    const Floats tanh = 1.f - 2.f / (exp_of(load(scores + at) * (2 * scale / cap)) + 1.f);
    store(scores + at, tanh * (cap / scale));
  }
}

// Turns the scores in [begin, end) into unnormalised weights, 0 outside [first, last], and returns their sum with
// the sink's.
inline float softmax(float* scores, Operand* weights, int64_t begin, int64_t end, int64_t first, int64_t last,
                     float scale, const float* sink) {
  std::fill(scores + begin, scores + first, -INFINITY);
  std::fill(scores + last + 1, scores + end, -INFINITY);
  Floats largest = splat(-INFINITY), total{};
  for (int64_t at = begin; at < end; at += LANES) largest = maximum(largest, load(scores + at));
  const float peak = max_of(largest);
  for (int64_t at = begin; at < end; at += LANES) {
    const Floats weight = exp_of((load(scores + at) - peak) * scale);
    total += weight;
    store_as(weights + at, weight);
  }
  return sum_of(total) + (sink ? std::exp(*sink - peak * scale) : 0);
}

template <int ROWS>
void attend_tile(const Attention& layer, const Batch& batch, const AttentionPlan& plan, const QueryTile& tile,
                 int thread, const float* qkv, Operand* out) {
  const int64_t group = layer.heads / layer.kv_heads, dim = layer.dim, stride = plan.stride;
  const int32_t* pages = batch.page_table + tile.span * batch.table_width;
  float* scores = plan.scores + thread * MAX_ROWS * stride;
  Operand* weights = plan.operands + thread * MAX_ROWS * (stride + dim);
  Operand* queries = weights + MAX_ROWS * stride;

  int64_t token[ROWS], head[ROWS];
  const float* given[ROWS];
  Operand* results[ROWS];
  for (int row = 0; row < ROWS; row++) {
    const int64_t source = (tile.first + row) / group;
    token[row] = plan.rows.token(source), head[row] = tile.kv_head * group + (tile.first + row) % group;
    given[row] = qkv + source * layer.width() + head[row] * layer.query_step();
    results[row] = out + (source * layer.heads + head[row]) * dim;
    scale_by(1, given[row], dim, queries + row * dim);
  }
  const int64_t begin = layer.first_visible(batch, token[0]) / PAGE * PAGE;
  const int64_t last = layer.last_visible(batch, token[ROWS - 1]), end = (last / LANES + 1) * LANES;
  const auto page_at = [&](int64_t position) { return pages[std::min(position, last) / PAGE]; };
  const auto keys_at = [&](int64_t position) { return layer.keys(page_at(position), tile.kv_head); };
  const auto values_at = [&](int64_t position) { return layer.values(page_at(position), tile.kv_head); };

  for (int64_t at = begin; at < end; at += PANEL) {
    Tile<ROWS> sums;
    const char* next = reinterpret_cast<const char*>(keys_at(at + PANEL));
    const char* after = reinterpret_cast<const char*>(keys_at(at + PANEL + LANES));
    sums.accumulate(queries, dim, keys_at(at) + at % PAGE * DEPTH, keys_at(at + LANES) + (at + LANES) % PAGE * DEPTH,
                    PAGE * DEPTH, dim / DEPTH, {next, after, PAGE * 4});
    sums.each_row([&](int row, Floats left, Floats right) {
      store(scores + row * stride + at, left), store(scores + row * stride + at + LANES, right);
    });
  }

  float totals[ROWS];
  for (int row = 0; row < ROWS; row++) {
    if (layer.soft_cap) apply_soft_cap(scores + row * stride, begin, end, layer.scale, layer.soft_cap);
    totals[row] = softmax(scores + row * stride, weights + row * stride, begin, end,
                          layer.first_visible(batch, token[row]), layer.last_visible(batch, token[row]), layer.scale,
                          layer.sinks ? layer.sinks + head[row] : nullptr);
  }

  for (int64_t d = 0; d < dim; d += PANEL) {
    const int64_t other = std::min<int64_t>(d + LANES, dim - LANES);
    Tile<ROWS> sums;
    for (int64_t at = begin; at <= last; at += PAGE) {
      const char* next = reinterpret_cast<const char*>(values_at(at + 2 * PAGE) + d * DEPTH);
      sums.accumulate(weights + at, stride, values_at(at) + d * DEPTH, values_at(at) + other * DEPTH, dim * DEPTH,
                      blocks_of(DEPTH, std::min<int64_t>(PAGE, last + 1 - at)), {next, next + 64, dim * 4});
    }
    sums.each_row([&](int row, Floats left, Floats right) {
      for (auto [at, sum] : {std::pair{d, left}, std::pair{other, right}}) {
        sum *= 1 / totals[row];
        store_as(results[row] + at, layer.has_gate ? times_sigmoid(sum, load(given[row] + dim + at)) : sum);
      }
    });
  }
}

// out[row][head][dim], for the plan's rows of `qkv`. All the batch's keys and values are already in their pages.
inline void attend(Team& team, const Attention& layer, const Batch& batch, const AttentionPlan& plan,
                   const float* qkv, Operand* out) {
  team.distribute(plan.tiles.size(), [&](int64_t task) {
    const QueryTile& tile = plan.tiles[task];
    with_rows(tile.count, [&](auto rows) { attend_tile<rows()>(layer, batch, plan, tile, team.rank, qkv, out); });
  });
}
