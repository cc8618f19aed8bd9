// The mixers that keep a state in place of keys and values. spec.py has their arithmetic.
//
// A span's tokens are taken one at a time, in a prompt as in decoding. So the state after a token is the same to the
// bit however the sequence was cut into spans, and it can be kept after any of them.
#pragma once
#include "batch.h"
#include "elementwise.h"

constexpr int MAX_TAPS = 8, MAX_KEY_DIM = 256;

struct Recurrence {
  // [slot][state_size]. A slot has the convolution's last inputs as [taps - 1][channel], and then each head's matrix.
  float* states;
  const float *filters, *filter_bias;       // [taps][channel], and [channel]
  const float *rates, *rate_bias, *norm;    // [value head], [value head] and [value_dim]
  int64_t state_size, channels, taps;       // `channels` is 0 in a layer with attention.
  int64_t key_heads, value_heads, key_dim, value_dim;  // 0 in a short convolution.

  float* state(int32_t slot) const { return states + slot * state_size; }
};

// A step's projected inputs, [token][stride].
struct Projected {
  float* values;
  int64_t stride;

  float* operator[](int64_t token) const { return values + token * stride; }
};

// For one vector of channels: calls write(token, the convolution of read(token) and those before it).
template <class Read, class Write>
INLINE void convolve(const Recurrence& layer, const Batch& batch, int64_t span, int64_t channel, Read read,
                     Write write) {
  const int64_t kept = layer.taps - 1, slot = batch.state_reads[span];
  const auto place = [&](int64_t tap) { return tap * layer.channels + channel; };
  Floats inputs[MAX_TAPS];
  for (int tap = 0; tap < kept; tap++) inputs[tap] = slot < 0 ? Floats{} : load(layer.state(slot) + place(tap));
  for (auto [token, end] = batch.tokens_of(span); token < end; token++) {
    inputs[kept] = read(token);
    Floats sum = load(layer.filter_bias + channel) + inputs[kept] * load(layer.filters + place(kept));
    for (int tap = 0; tap < kept; tap++) {
      sum += inputs[tap] * load(layer.filters + place(tap));
      inputs[tap] = inputs[tap + 1];
    }
    write(token, sum);
    if (const int32_t to = batch.state_writes[token]; to >= 0)
      for (int tap = 0; tap < kept; tap++) store(layer.state(to) + place(tap), inputs[tap]);
  }
}

// out[token][channel], from rows of [b | c | x].
inline void short_convolution(Team& team, const Recurrence& layer, const Batch& batch, Projected rows, Operand* out) {
  const int64_t channels = layer.channels, vectors = channels / LANES, size = 8, parts = blocks_of(size, vectors);
  team.distribute(batch.num_spans * parts, [&](int64_t task) {
    for (int64_t vector = task % parts * size, end = std::min(vector + size, vectors); vector < end; vector++) {
      const int64_t at = vector * LANES;
      convolve(
          layer, batch, task / parts, at,
          [&](int64_t token) { return load(rows[token] + at) * load(rows[token] + 2 * channels + at); },
          [&](int64_t token, Floats sum) {
            store_as(out + token * channels + at, sum * load(rows[token] + channels + at));
          });
    }
  });
}

// The gated delta rule, over rows of [queries | keys | values | z | b | a]. It overwrites them as it goes.
class GatedDelta {
 public:
  GatedDelta(const Recurrence& layer, const Batch& batch, Projected rows)
      : layer(layer), batch(batch), rows(rows), keys(layer.key_heads * layer.key_dim), values(2 * keys),
        gates(layer.channels), strengths(gates + layer.value_heads * layer.value_dim),
        decays(strengths + blocks_of(LANES, layer.value_heads) * LANES) {}

  // out[token][value head][value_dim]
  void run(Team& team, float epsilon, Operand* out) const {
    const int64_t group = layer.value_heads / layer.key_heads;
    // Each thread's share has some heads of every span, since one span may be a prompt.
    team.distribute(layer.key_heads * batch.num_spans, [&](int64_t task) {
      const int64_t span = task % batch.num_spans, key_head = task / batch.num_spans;
      prepare_unit(span, key_head * layer.key_dim, 1 / std::sqrt(float(layer.key_dim)));
      prepare_unit(span, keys + key_head * layer.key_dim, 1);
      for (int64_t head = key_head * group; head < (key_head + 1) * group; head++) {
        prepare_values(span, head);
        if (layer.value_dim % (4 * LANES) == 0) recur<4>(span, key_head, head);
        else recur<1>(span, key_head, head);
        finish(span, head, epsilon, out);
      }
    });
  }

 private:
  void convolve_in_place(int64_t span, int64_t first, int64_t count) const {
    for (int64_t at = first; at < first + count; at += LANES)
      convolve(layer, batch, span, at, [&](int64_t token) { return load(rows[token] + at); },
               [&](int64_t token, Floats sum) { store(rows[token] + at, silu(sum)); });
  }

  // A query or a key, brought to the given length.
  void prepare_unit(int64_t span, int64_t first, float length) const {
    convolve_in_place(span, first, layer.key_dim);
    for (auto [token, end] = batch.tokens_of(span); token < end; token++) {
      float* x = rows[token] + first;
      scale_by(length / std::sqrt(sum_of_squares(x, layer.key_dim) + 1e-6f), x, layer.key_dim, x);
    }
  }

  void prepare_values(int64_t span, int64_t head) const {
    convolve_in_place(span, values + head * layer.value_dim, layer.value_dim);
    for (auto [token, end] = batch.tokens_of(span); token < end; token++) {
      float &strength = rows[token][strengths + head], &decay = rows[token][decays + head];
      const float time = decay + layer.rate_bias[head];
      strength = sigmoid(strength);
      decay = std::exp(-layer.rates[head] * (time > 20 ? time : std::log1p(std::exp(time))));
    }
  }

  // Replaces each token's values by its result. A head's matrix lies in strips of a few vectors of columns, which do
  // not depend on one another. So one strip stays in the first-level cache while all the span's tokens pass.
  template <int VECTORS>
  void recur(int64_t span, int64_t key_head, int64_t head) const {
    constexpr int COLUMNS = VECTORS * LANES;
    const int64_t depth = layer.key_dim, slot = batch.state_reads[span];
    const Range tokens = batch.tokens_of(span);
    alignas(64) float unkept[MAX_KEY_DIM * COLUMNS];
    for (int64_t column = head * layer.value_dim; column < (head + 1) * layer.value_dim; column += COLUMNS) {
      const int64_t strip = (layer.taps - 1) * layer.channels + column * depth;
      const float* before = slot < 0 ? unkept : layer.state(slot) + strip;
      const float* next_strip = before + depth * COLUMNS;
      if (slot < 0) std::fill_n(unkept, depth * COLUMNS, 0.f);
      for (int64_t token = tokens.begin; token < tokens.end; token++) {
        float *row = rows[token], *value = row + values + column;
        float* after = batch.state_writes[token] < 0 ? unkept : layer.state(batch.state_writes[token]) + strip;
        const float *query = row + key_head * depth, *key = query + keys, decay = row[decays + head];
        Floats change[VECTORS] = {}, result[VECTORS] = {};
        for (int64_t i = 0; i < depth; i++)
          for (int at = 0; at < VECTORS; at++) change[at] += load(before + i * COLUMNS + at * LANES) * key[i];
        for (int at = 0; at < VECTORS; at++)
          change[at] = (load(value + at * LANES) - change[at] * decay) * row[strengths + head];
        for (int64_t i = 0; i < depth; i++) {
          const float k = key[i], q = query[i];
          for (int at = 0; at < COLUMNS && token == tokens.begin; at += 16)
            __builtin_prefetch(next_strip + i * COLUMNS + at, 0, 2);
          for (int at = 0; at < VECTORS; at++) {
            Floats state = load(before + i * COLUMNS + at * LANES) * decay;
            pin(state);  // The compiler could fuse either product with the sum, and must choose alike for every token.
            state += change[at] * k;
            store(after + i * COLUMNS + at * LANES, state);
            result[at] += state * q;
          }
        }
        for (int at = 0; at < VECTORS; at++) store(value + at * LANES, result[at]);
        before = after;
      }
    }
  }

  void finish(int64_t span, int64_t head, float epsilon, Operand* out) const {
    const int64_t dim = layer.value_dim;
    for (auto [token, end] = batch.tokens_of(span); token < end; token++) {
      float *x = rows[token] + values + head * dim, *gate = rows[token] + gates + head * dim;
      Operand* result = out + (token * layer.value_heads + head) * dim;
      rms_norm(x, layer.norm, dim, epsilon, x);
      each_vector(dim, [&](int64_t i) { store_as(result + i, load(x + i) * silu(load(gate + i))); });
    }
  }

  const Recurrence& layer;
  const Batch& batch;
  const Projected rows;
  const int64_t keys, values, gates, strengths, decays;  // Where each begins in a row.
};
