// The functions that library.py calls. Each returns false if it ran out of memory.
#include <new>

#include "decoder.h"
#include "draw.h"

template <class Body>
static bool guarded(Body body) {
  try {
    body();
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

extern "C" {

extern const int64_t lanes = LANES, operand_bytes = sizeof(Operand);

bool run_decoder(Decoder* model, const Batch* batch, const int32_t* ids, const float* given, const int32_t* wanted,
                 int64_t num_wanted, float* logits, int64_t threads) {
  return guarded([&] {
    static thread_local Step kept;
    Step& step = kept;  // Inside the team, `kept` would name each thread's own.
    step.prepare(*model, *batch, wanted, num_wanted, threads);
    run_team(threads, [&](Team& team) { step.run(team, ids, given, logits); });
  });
}

bool run_linear(const Matrix* matrix, const Operand* x, int64_t rows, float* out, int64_t threads) {
  return guarded([&] { run_team(threads, [&](Team& team) { multiply_into(team, *matrix, x, rows, out); }); });
}

bool run_packing(const char* const* starts, int64_t rows, int64_t row_bytes, char* packed, int64_t threads) {
  return guarded([&] { run_team(threads, [&](Team& team) { pack_rows(team, starts, rows, row_bytes, packed); }); });
}

bool run_embedding(const Matrix* matrix, const int64_t* ids, int64_t count, float* out) {
  for (int64_t i = 0; i < count; i++) read_row(*matrix, ids[i], out + i * matrix->depth);
  return true;
}

bool run_attention(const Attention* layer, const Batch* batch, const float* qkv, Operand* out, int64_t threads) {
  return guarded([&] {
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

bool run_adjustments(float* logits, int64_t rows, int64_t stride, int64_t vocabulary, const Adjustment* rules,
                     const int32_t* counts, const uint32_t* masks, int64_t threads) {
  return guarded([&] {
    run_team(rows > 1 ? threads : 1, [&](Team& team) {
      team.distribute(rows, [&](int64_t index) {
        const Adjustment& rule = rules[index];
        float* row = logits + rule.row * stride;
        if (rule.counts >= 0) penalize(row, vocabulary, rule, counts + rule.counts * vocabulary);
        if (rule.mask >= 0) forbid(row, vocabulary, masks + rule.mask * blocks_of(32, vocabulary));
      });
    });
  });
}

bool run_draws(const float* logits, int64_t rows, int64_t stride, int64_t vocabulary, const Draw* draws,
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
