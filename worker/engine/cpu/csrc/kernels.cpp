// The functions that library.py calls. It checks each array's type and shape, and these check the indices inside the
// arrays, before anything is read or written through them. Each returns null, or the reason why it did not run.
#include <cstddef>
#include <new>

#include "decoder.h"
#include "draw.h"

using Error = const char*;

template <class Body>
static Error guarded(Body body) {
  try {
    body();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return "out of memory";
  } catch (Error error) {
    return error;
  }
}

static void require(bool condition, Error otherwise) {
  if (!condition) throw otherwise;
}

template <class Index>
static bool all_within(const Index* values, int64_t count, int64_t low, int64_t end) {
  bool is_within = true;
  for (int64_t i = 0; i < count; i++) is_within &= values[i] >= low && values[i] < end;
  return is_within;
}

static bool is_increasing(const int32_t* values, int64_t count) {
  return std::adjacent_find(values, values + count, [](int32_t a, int32_t b) { return a >= b; }) == values + count;
}

static void check_batch(const Batch& batch, int64_t num_pages) {
  const int32_t* starts = batch.span_starts;
  require(starts[0] == 0 && starts[batch.num_spans] == batch.num_tokens && is_increasing(starts, batch.num_spans + 1),
          "the spans do not cover the batch's tokens in order");
  require(all_within(batch.slots, batch.num_tokens, 0, num_pages * PAGE), "a slot is outside the KV cache");
  require(batch.max_window > 0, "the window is empty");
  for (int64_t span = 0; span < batch.num_spans; span++) {
    const int32_t* positions = batch.positions + starts[span];
    const int64_t count = starts[span + 1] - starts[span];
    require(all_within(positions, count, 0, batch.table_width * PAGE), "a position is outside the page table");
    require(is_increasing(positions, count), "a span's positions are out of order");
    require(all_within(batch.page_table + span * batch.table_width, positions[count - 1] / PAGE + 1, 0, num_pages),
            "a page number is outside the KV cache");
    for (auto [token, end] = batch.tokens_of(span); token < end && batch.horizons; token++) {
      const int32_t most = token + 1 < end ? batch.horizons[token + 1] : batch.positions[token];
      require(batch.positions[token] <= batch.horizons[token] && batch.horizons[token] <= most,
              "a horizon is behind its token, past its span, or out of order");
    }
  }
}

static void check_step(const Decoder& model, const Batch& batch, const Batch& windowed, const Tokens& tokens) {
  int64_t checked[2] = {-1, -1};  // The number of pages that each of the two batches is known to fit.
  for (const Layer* layer = model.layers; layer < model.layers + model.num_layers; layer++) {
    const Attention& attention = layer->attention;
    const bool has_window = attention.window;
    if (!layer->has_attention()) {
      require(all_within(batch.state_reads, batch.num_spans, -1, model.num_states)
                  && all_within(batch.state_writes, batch.num_tokens, -1, model.num_states),
              "a slot is outside the recurrent state");
    } else if (std::exchange(checked[has_window], attention.num_pages) != attention.num_pages) {
      check_batch(has_window ? windowed : batch, attention.num_pages);
    }
  }
  require(windowed.table_width == batch.table_width, "the two page tables differ in width");
  require(all_within(tokens.ids, batch.num_tokens, -tokens.num_given, model.embedding.rows),
          "an id is outside the vocabulary");
  require(!tokens.adapters || all_within(tokens.adapters, batch.num_tokens, -1, model.num_adapters),
          "a token's adapter is not among the model's");
  require(all_within(tokens.wanted, tokens.num_wanted, 0, batch.num_tokens)
              && is_increasing(tokens.wanted, tokens.num_wanted),
          "the wanted rows are outside the batch, or out of order");
}

struct Field {
  const char* name;
  int64_t offset, size;
};
#define STRUCT(Type) {#Type, 0, sizeof(Type)}
#define FIELD(Type, name) {#Type "." #name, offsetof(Type, name), sizeof(Type::name)}

extern "C" {

extern const int64_t lanes = LANES, max_rows = MAX_ROWS, operand_bytes = sizeof(Operand);

// What this compiler made of each structure that Python fills. library.py compares it with its own on loading.
extern const Field layout[] = {
    {"PAGE", 0, PAGE}, {"RANK_STEP", 0, RANK_STEP}, {"MAX_TAPS", 0, MAX_TAPS}, {"MAX_KEY_DIM", 0, MAX_KEY_DIM},
    STRUCT(Matrix), FIELD(Matrix, weights), FIELD(Matrix, bias), FIELD(Matrix, order), FIELD(Matrix, adapters),
    FIELD(Matrix, format), FIELD(Matrix, rows), FIELD(Matrix, outputs), FIELD(Matrix, depth), FIELD(Matrix, group),
    FIELD(Matrix, zero), FIELD(Matrix, has_offsets), FIELD(Matrix, scale_bytes), FIELD(Matrix, max_rank),
    STRUCT(Lora), FIELD(Lora, down), FIELD(Lora, up), FIELD(Lora, rank),
    STRUCT(Batch), FIELD(Batch, positions), FIELD(Batch, slots), FIELD(Batch, span_starts), FIELD(Batch, page_table),
    FIELD(Batch, state_reads), FIELD(Batch, state_writes), FIELD(Batch, coordinates), FIELD(Batch, horizons),
    FIELD(Batch, num_tokens), FIELD(Batch, num_spans), FIELD(Batch, table_width), FIELD(Batch, max_window),
    STRUCT(Tokens), FIELD(Tokens, ids), FIELD(Tokens, adapters), FIELD(Tokens, wanted), FIELD(Tokens, given),
    FIELD(Tokens, num_wanted), FIELD(Tokens, num_given), FIELD(Tokens, given_layers),
    STRUCT(Attention), FIELD(Attention, pages), FIELD(Attention, num_pages), FIELD(Attention, heads),
    FIELD(Attention, kv_heads), FIELD(Attention, dim), FIELD(Attention, window), FIELD(Attention, has_gate),
    FIELD(Attention, is_bidirectional), FIELD(Attention, is_reader), FIELD(Attention, sinks), FIELD(Attention, scale),
    FIELD(Attention, soft_cap),
    STRUCT(Recurrence), FIELD(Recurrence, states), FIELD(Recurrence, filters), FIELD(Recurrence, filter_bias),
    FIELD(Recurrence, rates), FIELD(Recurrence, rate_bias), FIELD(Recurrence, norm), FIELD(Recurrence, state_size),
    FIELD(Recurrence, channels), FIELD(Recurrence, taps), FIELD(Recurrence, key_heads), FIELD(Recurrence, value_heads),
    FIELD(Recurrence, key_dim), FIELD(Recurrence, value_dim),
    STRUCT(Rope), FIELD(Rope, frequencies), FIELD(Rope, axes), FIELD(Rope, pairs), FIELD(Rope, interleaved),
    FIELD(Rope, scale),
    STRUCT(Activation), FIELD(Activation, is_gelu), FIELD(Activation, limit), FIELD(Activation, sharpness),
    STRUCT(FeedForward), FIELD(FeedForward, gate), FIELD(FeedForward, up), FIELD(FeedForward, down),
    FIELD(FeedForward, activation),
    STRUCT(Experts), FIELD(Experts, router), FIELD(Experts, shared_gate), FIELD(Experts, each),
    FIELD(Experts, router_norm), FIELD(Experts, input_norm), FIELD(Experts, output_norm), FIELD(Experts, shared_norm),
    FIELD(Experts, scales), FIELD(Experts, active), FIELD(Experts, is_normalized),
    STRUCT(Layer), FIELD(Layer, inputs), FIELD(Layer, out), FIELD(Layer, attention), FIELD(Layer, recurrence),
    FIELD(Layer, dense), FIELD(Layer, experts), FIELD(Layer, input_gate), FIELD(Layer, input_out),
    FIELD(Layer, mixer_norm), FIELD(Layer, query_norm), FIELD(Layer, key_norm), FIELD(Layer, post_mixer_norm),
    FIELD(Layer, mlp_norm), FIELD(Layer, post_mlp_norm), FIELD(Layer, input_norm), FIELD(Layer, rope),
    FIELD(Layer, values_are_keys), FIELD(Layer, normalizes_values), FIELD(Layer, output_scale),
    STRUCT(LayerInputs), FIELD(LayerInputs, embedding), FIELD(LayerInputs, projection), FIELD(LayerInputs, norm),
    FIELD(LayerInputs, size), FIELD(LayerInputs, image_id), FIELD(LayerInputs, embedding_scale),
    FIELD(LayerInputs, projection_scale),
    STRUCT(Decoder), FIELD(Decoder, layers), FIELD(Decoder, ropes), FIELD(Decoder, final_norm),
    FIELD(Decoder, embedding), FIELD(Decoder, head), FIELD(Decoder, layer_inputs), FIELD(Decoder, num_layers),
    FIELD(Decoder, num_ropes), FIELD(Decoder, hidden), FIELD(Decoder, num_states), FIELD(Decoder, num_adapters),
    FIELD(Decoder, epsilon), FIELD(Decoder, embedding_scale), FIELD(Decoder, residual_scale),
    FIELD(Decoder, layers_done),
    STRUCT(Draw), FIELD(Draw, temperature), FIELD(Draw, top_p), FIELD(Draw, min_p), FIELD(Draw, top_k),
    FIELD(Draw, seed),
    STRUCT(Adjustment), FIELD(Adjustment, row), FIELD(Adjustment, counts), FIELD(Adjustment, mask),
    FIELD(Adjustment, repetition), FIELD(Adjustment, frequency), FIELD(Adjustment, presence),
};
extern const int64_t layout_size = sizeof layout / sizeof(Field);

// The row of FORMATS that has this name, or -1.
int find_format(const char* name) {
  for (const WeightFormat& format : FORMATS)
    if (std::strcmp(format.name, name) == 0) return &format - FORMATS;
  return -1;
}

Error run_decoder(Decoder* model, const Batch* batch, const Batch* windowed, const Tokens* tokens, float* logits,
                  int64_t threads) {
  return guarded([&] {
    check_step(*model, *batch, *windowed, *tokens);
    static thread_local Step kept;
    Step& step = kept;  // Inside the team, `kept` would name each thread's own.
    step.prepare(*model, *batch, *windowed, *tokens, threads);
    run_team(threads, [&](Team& team) { step.run(team, logits); });
  });
}

Error run_linear(const Matrix* matrix, const Operand* x, int64_t rows, float* out, int64_t threads) {
  return guarded([&] {
    static thread_local Buffer<char> memory;
    char* converted = memory.reserve(rows * product_bytes({matrix}));
    run_team(threads, [&](Team& team) { Product(team, {matrix}, {x, rows}, converted).into(out, matrix->outputs); });
  });
}

Error run_packing(const char* weight, int64_t rows, int64_t row_bytes, char* packed, int64_t threads) {
  return guarded([&] { run_team(threads, [&](Team& team) { pack_rows(team, weight, rows, row_bytes, packed); }); });
}

Error run_embedding(const Matrix* matrix, const int64_t* ids, int64_t count, float* out) {
  return guarded([&] {
    require(all_within(ids, count, 0, matrix->rows), "an id is outside the vocabulary");
    for (int64_t i = 0; i < count; i++) format_of(*matrix).read_row(*matrix, ids[i], out + i * matrix->depth);
  });
}

Error run_attention(const Attention* layer, const Batch* batch, const float* qkv, Operand* out, int64_t threads) {
  return guarded([&] {
    check_batch(*batch, layer->num_pages);
    static thread_local AttentionPlan kept;
    AttentionPlan& plan = kept;
    plan.prepare(*batch, *layer, {nullptr, batch->num_tokens}, threads);
    run_team(threads, [&](Team& team) {
      const Range mine = team.share(batch->num_tokens);
      for (int64_t token = mine.begin; token < mine.end; token++)
        cache_token(*layer, *batch, token, qkv + token * layer->width());
      team.barrier();
      attend(team, *layer, *batch, plan, qkv, out);
    });
  });
}

Error run_adjustments(float* logits, int64_t rows, int64_t stride, int64_t vocabulary, const Adjustment* rules,
                      int64_t num_rules, const int32_t* counts, int64_t num_counts, const uint32_t* masks,
                      int64_t num_masks, int64_t threads) {
  return guarded([&] {
    for (const Adjustment* rule = rules; rule < rules + num_rules; rule++)
      require(rule->row >= 0 && rule->row < rows && rule->counts < num_counts && rule->mask < num_masks,
              "an adjustment names a row outside the logits, the counts or the masks");
    run_team(num_rules > 1 ? threads : 1, [&](Team& team) {
      team.distribute(num_rules, [&](int64_t index) {
        const Adjustment& rule = rules[index];
        float* row = logits + rule.row * stride;
        if (rule.counts >= 0) penalize(row, vocabulary, rule, counts + rule.counts * vocabulary);
        if (rule.mask >= 0) forbid(row, vocabulary, masks + rule.mask * blocks_of(32, vocabulary));
      });
    });
  });
}

Error run_draws(const float* logits, int64_t rows, int64_t stride, int64_t vocabulary, const Draw* draws,
                int64_t* tokens, int64_t threads) {
  return guarded([&] {
    static thread_local Buffer<float> memory;
    const int64_t size = padded_vocabulary(vocabulary);
    float* weights = memory.reserve(threads * size);
    run_team(rows > 1 ? threads : 1, [&](Team& team) {
      team.distribute(rows, [&](int64_t row) {
        tokens[row] = draw_token(logits + row * stride, vocabulary, draws[row], weights + team.rank * size);
      });
    });
  });
}
}
