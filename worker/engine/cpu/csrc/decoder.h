// A whole step of a Llama-shaped decoder in one call. fused.py fills these structures from a DecoderSpec.
#pragma once
#include "attention.h"
#include "matmul.h"

struct Rope {
  const float* frequencies;  // [pairs]
  int64_t pairs, interleaved;
  float scale;
};

// The norms are RMS weights. Those that a family lacks are null.
struct Layer {
  Matrix query, key, value, out, gate, up, down;
  const float *attention_norm, *query_norm, *key_norm, *post_attention_norm, *mlp_norm, *post_mlp_norm;
  Attention attention;
  int64_t rope;
};

struct Decoder {
  const Layer* layers;
  const Rope* ropes;
  const float* final_norm;
  Matrix embedding, head;
  int64_t num_layers, num_ropes, hidden, gelu;
  float epsilon, embedding_scale;
  int64_t layers_done;  // Read from another thread, to tell a long step from a hang.
};

template <class Out>
INLINE void rms_norm(const float* x, const float* weight, int64_t size, float epsilon, Out* out) {
  Floats squares{};
  for (int64_t i = 0; i < size; i += LANES) squares += load(x + i) * load(x + i);
  const float factor = 1 / std::sqrt(sum_of(squares) / size + epsilon);
  for (int64_t i = 0; i < size; i += LANES) store_as(out + i, load(x + i) * factor * load(weight + i));
}

INLINE Floats activate(Floats x, bool gelu) {
  // GELU's tanh form is x * sigmoid(2u), so both activations are a sigmoid gate.
  const Floats gate = gelu ? 1.59576912f * (x + 0.044715f * x * x * x) : x;
  return x / (1.f + exp_of(-gate));
}

template <int GAP>
INLINE void rotate(float* __restrict a, float* __restrict b, const float* cos, const float* sin, int64_t pairs) {
  for (int64_t i = 0; i < pairs; i++) {
    const float x = a[i * GAP], y = b[i * GAP];
    a[i * GAP] = x * cos[i] - y * sin[i], b[i * GAP] = y * cos[i] + x * sin[i];
  }
}

class Step {
 public:
  // Takes all the memory that the step needs. `wanted` lists, in order, the tokens whose logits are asked for.
  void prepare(Decoder& decoder, const Batch& tokens, const int32_t* wanted_tokens, int64_t count, int threads) {
    model = &decoder, batch = tokens, wanted = wanted_tokens, num_wanted = count;
    const Layer& layer = model->layers[0];
    const int64_t rows = batch.num_tokens;
    residual = float_memory[0].reserve(rows * model->hidden);
    update = float_memory[1].reserve(rows * model->hidden);
    qkv = float_memory[2].reserve(rows * layer.attention.width());
    angles = float_memory[3].reserve(rows * model->num_ropes * layer.attention.dim);
    normed = operand_memory[0].reserve(rows * model->hidden);
    inner = operand_memory[1].reserve(rows * std::max(layer.out.depth, layer.down.depth));
    int64_t row_bytes = converted_bytes({&model->head});
    for (const Layer* one = model->layers; one < model->layers + model->num_layers; one++)
      row_bytes = std::max({row_bytes, converted_bytes({&one->query, &one->key, &one->value}),
                            converted_bytes({&one->out}), converted_bytes({&one->gate, &one->up}),
                            converted_bytes({&one->down})});
    converted = converted_memory.reserve(rows * row_bytes);
    plan.prepare(batch, layer.attention, threads);
    last_plan.prepare(batch, layer.attention, threads, wanted, num_wanted);
  }

  // A token with a negative id takes row -1 - id of `given` for its embedding.
  void run(Team& team, const int32_t* ids, const float* given, float* logits) {
    for (Range mine = team.share(batch.num_tokens); mine.begin < mine.end; mine.begin++)
      embed(mine.begin, ids[mine.begin], given);
    team.barrier();
    int64_t rows = batch.num_tokens;
    for (int64_t index = 0; index < model->num_layers; index++) {
      const Layer& layer = model->layers[index];
      const bool is_last = index + 1 == model->num_layers;
      project(team, layer);
      // The last layer's results feed nothing but the logits, so only the wanted tokens go on.
      attend(team, layer.attention, batch, is_last ? last_plan : plan, qkv, inner);
      team.barrier();
      if (is_last) rows = keep_wanted(team, layer);
      add_product(team, layer.out, rows, layer.post_attention_norm, layer.mlp_norm);
      Product(team, {&layer.gate, &layer.up}, normed, rows, converted)
          .in_pairs([&](int64_t row, int64_t column, Floats gate, Floats up) {
            store_as(inner + row * layer.down.depth + column, activate(gate, model->gelu) * up);
          });
      team.barrier();
      const float* next_norm = is_last ? model->final_norm : model->layers[index + 1].attention_norm;
      add_product(team, layer.down, rows, layer.post_mlp_norm, next_norm);
      if (team.rank == 0) model->layers_done++;
    }
    Product(team, {&model->head}, normed, rows, converted).into(logits, model->head.outputs);
  }

 private:
  float* angles_of(int64_t token, int64_t rope) const {
    return angles + (token * model->num_ropes + rope) * model->layers[0].attention.dim;
  }

  void embed(int64_t token, int64_t id, const float* given) {
    float* row = residual + token * model->hidden;
    if (id < 0) {
      std::copy_n(given + (-1 - id) * model->hidden, model->hidden, row);
    } else {
      format_of(model->embedding).read_row(model->embedding, id, row);
      for (int64_t i = 0; i < model->hidden; i++) row[i] *= model->embedding_scale;
    }
    rms_norm(row, model->layers[0].attention_norm, model->hidden, model->epsilon, normed + token * model->hidden);
    for (int64_t index = 0; index < model->num_ropes; index++) {
      const Rope& rope = model->ropes[index];
      float* cos = angles_of(token, index);
      for (int64_t i = 0; i < rope.pairs; i++) {
        const float angle = batch.positions[token] * rope.frequencies[i];
        cos[i] = std::cos(angle) * rope.scale, cos[rope.pairs + i] = std::sin(angle) * rope.scale;
      }
    }
  }

  // Leaves rotated queries in `qkv`, and keys and values in their pages.
  void project(Team& team, const Layer& layer) {
    const Attention& shape = layer.attention;
    Product(team, {&layer.query, &layer.key, &layer.value}, normed, batch.num_tokens, converted)
        .into(qkv, shape.width());
    team.barrier();
    const Rope& rope = model->ropes[layer.rope];
    const Range mine = team.share(batch.num_tokens);
    for (int64_t token = mine.begin; token < mine.end; token++) {
      float* row = qkv + token * shape.width();
      const float *cos = angles_of(token, layer.rope), *sin = cos + rope.pairs;
      for (int64_t head = 0; head < shape.heads + shape.kv_heads; head++) {
        float* x = row + head * shape.dim;
        const float* norm = head < shape.heads ? layer.query_norm : layer.key_norm;
        if (norm) rms_norm(x, norm, shape.dim, model->epsilon, x);
        if (rope.interleaved) rotate<2>(x, x + 1, cos, sin, rope.pairs);
        else rotate<1>(x, x + rope.pairs, cos, sin, rope.pairs);
      }
      cache_token(shape, batch, token, row);
    }
    team.barrier();
  }

  int64_t keep_wanted(Team& team, const Layer& layer) {
    for (int64_t row = 0; row < num_wanted && team.rank == 0; row++) {
      std::memmove(residual + row * model->hidden, residual + wanted[row] * model->hidden, model->hidden * 4);
      std::memmove(inner + row * layer.out.depth, inner + wanted[row] * layer.out.depth,
                   layer.out.depth * sizeof(Operand));
    }
    team.barrier();
    return num_wanted;
  }

  // residual += inner . matrix^T, and `normed` is the result under `next_norm`.
  void add_product(Team& team, const Matrix& matrix, int64_t rows, const float* post_norm, const float* next_norm) {
    const int64_t hidden = model->hidden;
    Product(team, {&matrix}, inner, rows, converted).into(update, hidden);
    team.barrier();
    const Range mine = team.share(rows);
    for (int64_t row = mine.begin; row < mine.end; row++) {
      float *x = residual + row * hidden, *change = update + row * hidden;
      if (post_norm) rms_norm(change, post_norm, hidden, model->epsilon, change);
      for (int64_t i = 0; i < hidden; i += LANES) store(x + i, load(x + i) + load(change + i));
      rms_norm(x, next_norm, hidden, model->epsilon, normed + row * hidden);
    }
    team.barrier();
  }

  Decoder* model;
  Batch batch;
  const int32_t* wanted;
  int64_t num_wanted;
  AttentionPlan plan, last_plan;
  float *residual, *update, *qkv, *angles;
  Operand *normed, *inner;
  char* converted;
  Buffer<float> float_memory[4];
  Buffer<Operand> operand_memory[2];
  Buffer<char> converted_memory;
};
