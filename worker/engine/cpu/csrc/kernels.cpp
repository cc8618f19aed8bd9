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
  }
}

struct Field {
  const char* name;
  int64_t offset, size;
};
#define STRUCT(Type) {#Type, 0, sizeof(Type)}
#define FIELD(Type, name) {#Type "." #name, offsetof(Type, name), sizeof(Type::name)}

extern "C" {

extern const int64_t lanes = LANES, operand_bytes = sizeof(Operand);

// What this compiler made of each structure that Python fills. library.py compares it with its own on loading.
extern const Field layout[] = {
    {"PAGE", 0, PAGE},
    STRUCT(Matrix), FIELD(Matrix, weights), FIELD(Matrix, bias), FIELD(Matrix, order), FIELD(Matrix, format),
    FIELD(Matrix, rows), FIELD(Matrix, outputs), FIELD(Matrix, depth), FIELD(Matrix, group), FIELD(Matrix, zero),
    FIELD(Matrix, has_offsets), FIELD(Matrix, scale_bytes),
    STRUCT(Batch), FIELD(Batch, positions), FIELD(Batch, slots), FIELD(Batch, span_starts), FIELD(Batch, page_table),
    FIELD(Batch, num_tokens), FIELD(Batch, num_spans), FIELD(Batch, table_width), FIELD(Batch, max_window),
    STRUCT(Attention), FIELD(Attention, pages), FIELD(Attention, num_pages), FIELD(Attention, heads),
    FIELD(Attention, kv_heads), FIELD(Attention, dim), FIELD(Attention, window), FIELD(Attention, sinks),
    FIELD(Attention, scale), FIELD(Attention, soft_cap),
    STRUCT(Rope), FIELD(Rope, frequencies), FIELD(Rope, pairs), FIELD(Rope, interleaved), FIELD(Rope, scale),
    STRUCT(Layer), FIELD(Layer, query), FIELD(Layer, key), FIELD(Layer, value), FIELD(Layer, out), FIELD(Layer, gate),
    FIELD(Layer, up), FIELD(Layer, down),
    FIELD(Layer, attention_norm), FIELD(Layer, query_norm), FIELD(Layer, key_norm), FIELD(Layer, post_attention_norm),
    FIELD(Layer, mlp_norm), FIELD(Layer, post_mlp_norm), FIELD(Layer, attention), FIELD(Layer, rope),
    STRUCT(Decoder), FIELD(Decoder, layers), FIELD(Decoder, ropes), FIELD(Decoder, final_norm),
    FIELD(Decoder, embedding), FIELD(Decoder, head), FIELD(Decoder, num_layers), FIELD(Decoder, num_ropes),
    FIELD(Decoder, hidden), FIELD(Decoder, gelu), FIELD(Decoder, epsilon), FIELD(Decoder, embedding_scale),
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

Error run_decoder(Decoder* model, const Batch* batch, const int32_t* ids, const float* given, int64_t num_given,
                  const int32_t* wanted, int64_t num_wanted, float* logits, int64_t threads) {
  return guarded([&] {
    check_batch(*batch, model->layers[0].attention.num_pages);
    require(all_within(ids, batch->num_tokens, -num_given, model->embedding.rows), "an id is outside the vocabulary");
    require(all_within(wanted, num_wanted, 0, batch->num_tokens) && is_increasing(wanted, num_wanted),
            "the wanted rows are outside the batch, or out of order");
    static thread_local Step kept;
    Step& step = kept;  // Inside the team, `kept` would name each thread's own.
    step.prepare(*model, *batch, wanted, num_wanted, threads);
    run_team(threads, [&](Team& team) { step.run(team, ids, given, logits); });
  });
}

Error run_linear(const Matrix* matrix, const Operand* x, int64_t rows, float* out, int64_t threads) {
  return guarded([&] {
    static thread_local Buffer<char> memory;
    char* converted = memory.reserve(rows * converted_bytes({matrix}));
    run_team(threads, [&](Team& team) { Product(team, {matrix}, x, rows, converted).into(out, matrix->outputs); });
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
    plan.prepare(*batch, *layer, threads);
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
