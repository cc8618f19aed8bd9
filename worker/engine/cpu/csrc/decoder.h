// A whole step of a decoder in one call. layers.py fills these structures from a DecoderSpec, which says what each part
// does. A matrix that a family lacks has no rows, and a norm that it lacks is null.
#pragma once
#include "attention.h"
#include "experts.h"
#include "recurrent.h"

struct Layer {
  Matrix inputs[4], out;  // The mixer's.
  Attention attention;    // It has no heads in a recurrent layer.
  Recurrence recurrence;
  FeedForward dense;  // Beside experts, the shared one.
  Experts experts;
  Matrix input_gate, input_out;
  const float *mixer_norm, *query_norm, *key_norm, *post_mixer_norm, *mlp_norm, *post_mlp_norm, *input_norm;
  int64_t rope, values_are_keys, normalizes_values;
  float output_scale;

  bool has_attention() const { return attention.heads; }
  bool stores() const { return !has_attention() || !attention.is_reader; }
  int64_t projected_width() const {
    if (has_attention()) return attention.width();
    return inputs[0].width() + inputs[1].width() + inputs[2].width() + inputs[3].width();
  }
};

struct LayerInputs {
  Matrix embedding, projection;
  const float* norm;
  int64_t size, image_id;  // `size` is 0 if there are none.
  float embedding_scale, projection_scale;
};

struct Decoder {
  const Layer* layers;
  const Rope* ropes;
  const float* final_norm;
  Matrix embedding, head;
  LayerInputs layer_inputs;
  int64_t num_layers, num_ropes, hidden, num_states, num_adapters;
  float epsilon, embedding_scale, residual_scale;
  int64_t layers_done;  // Read from another thread, to tell a long step from a hang.
};

// What a step is given besides its batch.
struct Tokens {
  const int32_t* ids;       // A negative one takes row -1 - id of `given` for its embedding.
  const int32_t* adapters;  // Null, or for each token its adapter's number or -1.
  const int32_t* wanted;    // The tokens whose logits are asked for, in order.
  const float* given;       // [num_given][given_layers][hidden]
  int64_t num_wanted, num_given, given_layers;
};

class Step {
 public:
  // Takes all the memory that the step needs. `windowed` is the batch as the layers with a window have it paged.
  void prepare(Decoder& decoder, const Batch& whole, const Batch& windowed, const Tokens& given, int threads) {
    model = &decoder, batches[0] = whole, batches[1] = windowed, tokens = given, hidden = model->hidden;
    for (last_storing = model->num_layers - 1; !model->layers[last_storing].stores();) last_storing--;
    wanted_adapters.resize(tokens.num_wanted);
    for (int64_t row = 0; row < tokens.num_wanted && tokens.adapters; row++)
      wanted_adapters[row] = tokens.adapters[tokens.wanted[row]];
    plan_attention(threads);
    reserve(whole.num_tokens);
  }

  void run(Team& team, float* logits) {
    Active rows = all_rows();
    embed(team, rows);
    for (int64_t index = 0; index < model->num_layers; index++) {
      const Layer& layer = model->layers[index];
      const auto& [first, second, third, fourth] = layer.inputs;
      Product(team, {&first, &second, &third, &fourth}, rows.of(normed), scratch)
          .into(projected, layer.projected_width());
      team.barrier();
      if (layer.has_attention()) attention(team, index, rows);
      else recurrence(team, index, rows);
      Product(team, {&layer.out}, rows.of(inner), scratch).into(update, hidden);
      team.barrier();
      each_row(team, rows, [&](int64_t row) { feed(row, add_update(row, layer.post_mixer_norm), layer.mlp_norm); });
      feed_forward(team, index, rows);
      if (team.rank == 0) model->layers_done++;
    }
    Product(team, {&model->head}, rows.of(normed), scratch).into(logits, model->head.outputs);
  }

 private:
  // The rows that are still being computed.
  struct Active : Rows {
    const int32_t* adapters;

    Input of(const Operand* x) const { return {x, count, adapters}; }
  };

  Active all_rows() const { return {{nullptr, batches[0].num_tokens}, tokens.adapters}; }
  Active wanted_rows() const {
    return {{tokens.wanted, tokens.num_wanted}, tokens.adapters ? wanted_adapters.data() : nullptr};
  }

  template <class Body>
  static INLINE void each_row(Team& team, const Rows& rows, Body body) {
    for (auto [row, end] = team.share(rows.count); row < end; row++) body(row);
    team.barrier();
  }

  // Layers with heads of the same sizes, over the same rows, share a plan.
  void plan_attention(int threads) {
    plans.resize(model->num_layers), plan_of.resize(model->num_layers);
    for (int64_t index = 0; index < model->num_layers; index++) {
      const Attention& own = model->layers[index].attention;
      int64_t& first = plan_of[index] = index < last_storing ? 0 : last_storing;
      while (!own.has_the_sizes_of(model->layers[first].attention)) first++;
      if (first == index && own.heads)
        plans[index].prepare(batches[0], own, index < last_storing ? all_rows() : wanted_rows(), threads);
    }
  }

  // Each buffer is as wide as its widest use in any layer.
  void reserve(int64_t rows) {
    const LayerInputs& extra = model->layer_inputs;
    int64_t projected_width = extra.projection.width(), inner_width = extra.size, active = 0, experts = 0;
    int64_t bytes = std::max(product_bytes({&model->head}), product_bytes({&extra.projection}));
    for (const Layer* one = model->layers; one < model->layers + model->num_layers; one++) {
      const Experts& mixture = one->experts;
      active = std::max(active, mixture.active), experts = std::max(experts, mixture.count());
      projected_width = std::max({projected_width, one->projected_width(), mixture.score_width()});
      inner_width = std::max({inner_width, one->out.depth, one->dense.down.depth,
                              mixture.active * mixture.each.down.depth});
      bytes = std::max({bytes, product_bytes({one->inputs, one->inputs + 1, one->inputs + 2, one->inputs + 3}),
                        product_bytes({&one->out}), one->dense.scratch_bytes(false),
                        product_bytes({&mixture.router, &mixture.shared_gate}),
                        mixture.active * mixture.each.scratch_bytes(true),
                        product_bytes({&one->input_gate, &one->input_out})});
    }
    angle_width = 0;
    for (int64_t rope = 0; rope < model->num_ropes; rope++)
      angle_width = std::max(angle_width, 2 * model->ropes[rope].pairs);
    residual = float_memory[0].reserve(rows * hidden);
    update = float_memory[1].reserve(rows * hidden);
    projected = float_memory[2].reserve(rows * projected_width);
    angles = float_memory[3].reserve(rows * model->num_ropes * angle_width);
    expert_results = float_memory[4].reserve(rows * active * hidden);
    layer_inputs = float_memory[5].reserve(rows * extra.projection.rows);
    normed = operand_memory[0].reserve(rows * hidden);
    inner = operand_memory[1].reserve(rows * inner_width);
    scratch = scratch_memory.reserve(rows * bytes);
    routing.prepare(rows * active, experts);
  }

  float* angles_of(int64_t token, int64_t rope) const {
    return angles + (token * model->num_ropes + rope) * angle_width;
  }

  const float* given_row(int64_t token, int64_t layer) const {
    const int64_t id = tokens.ids[token];
    if (id >= 0 || layer >= tokens.given_layers) return nullptr;
    return tokens.given + ((-1 - id) * tokens.given_layers + layer) * hidden;
  }

  // Makes `x`, under a norm if there is one, the row's input to the next product.
  void feed(int64_t row, const float* x, const float* weight) const {
    if (weight) rms_norm(x, weight, hidden, model->epsilon, normed + row * hidden);
    else scale_by(1, x, hidden, normed + row * hidden);
  }

  void norm_in_place(float* x, const float* weight) const {
    if (weight) rms_norm(x, weight, hidden, model->epsilon, x);
  }

  // Adds a row of `update` to the residual stream, and returns the sum.
  float* add_update(int64_t row, const float* post_norm) const {
    norm_in_place(update + row * hidden, post_norm);
    add_scaled(model->residual_scale, update + row * hidden, hidden, residual + row * hidden);
    return residual + row * hidden;
  }

  void embed(Team& team, const Active& rows) {
    const Batch& batch = batches[0];
    const bool has_layer_inputs = model->layer_inputs.size;
    const float* first_norm = model->layers[0].mixer_norm;
    each_row(team, rows, [&](int64_t token) {
      float* x = residual + token * hidden;
      if (const float* given = given_row(token, 0)) {
        std::copy_n(given, hidden, x);
      } else {
        format_of(model->embedding).read_row(model->embedding, tokens.ids[token], x);
        scale_by(model->embedding_scale, x, hidden, x);
      }
      feed(token, x, has_layer_inputs ? nullptr : first_norm);
      const int32_t* coordinates = batch.coordinates ? batch.coordinates + 3 * token : nullptr;
      for (int64_t rope = 0; rope < model->num_ropes; rope++)
        model->ropes[rope].fill(angles_of(token, rope), batch.positions[token], coordinates);
    });
    if (!has_layer_inputs) return;
    const LayerInputs& extra = model->layer_inputs;
    const int64_t width = extra.projection.rows;
    Product(team, {&extra.projection}, rows.of(normed), scratch).into(projected, width);
    team.barrier();
    each_row(team, rows, [&](int64_t token) {
      float *own = layer_inputs + token * width, *x = projected + token * width;
      const int64_t id = tokens.ids[token] < 0 ? extra.image_id : tokens.ids[token];
      format_of(extra.embedding).read_row(extra.embedding, id, own);
      scale_by(extra.projection_scale, x, width, x);
      for (int64_t at = 0; at < width; at += extra.size)
        rms_norm(x + at, extra.norm, extra.size, model->epsilon, x + at);
      add_scaled(extra.embedding_scale, own, width, x);
      scale_by(std::sqrt(0.5f), x, width, own);
      feed(token, residual + token * hidden, first_norm);
    });
  }

  // Leaves its result in `inner`, as `recurrence` does.
  void attention(Team& team, int64_t index, Active& rows) {
    const Layer& layer = model->layers[index];
    const Attention& shape = layer.attention;
    const Batch& batch = batches[shape.window != 0];
    const int64_t dim = shape.dim, keys_width = shape.kv_heads * dim;
    each_row(team, rows, [&](int64_t row) {
      float *queries = projected + row * shape.width(), *keys = queries + shape.query_width();
      const auto turn = [&](float* head, const float* norm) {
        if (norm) rms_norm(head, norm, dim, model->epsilon, head);
        model->ropes[layer.rope].rotate(head, angles_of(rows.token(row), layer.rope));
      };
      for (float* query = queries; query < keys; query += shape.query_step()) turn(query, layer.query_norm);
      if (shape.is_reader) return;
      for (float *key = keys, *value = keys + keys_width; key < keys + keys_width; key += dim, value += dim) {
        if (layer.values_are_keys) std::copy_n(key, dim, value);
        if (layer.normalizes_values) scale_by(rms_factor(value, dim, model->epsilon), value, dim, value);
        turn(key, layer.key_norm);
      }
      cache_token(shape, batch, row, queries);
    });
    if (index == last_storing) rows = keep_wanted(team, projected, shape.width());
    attend(team, shape, batch, plans[plan_of[index]], projected, inner);
    team.barrier();
  }

  void recurrence(Team& team, int64_t index, Active& rows) {
    const Layer& layer = model->layers[index];
    const Projected inputs{projected, layer.projected_width()};
    if (layer.recurrence.key_heads) GatedDelta(layer.recurrence, batches[0], inputs).run(team, model->epsilon, inner);
    else short_convolution(team, layer.recurrence, batches[0], inputs, inner);
    team.barrier();
    if (index == last_storing) rows = keep_wanted(team, inner, layer.out.depth);
  }

  // Once the last layer that stores anything has done so, the results feed nothing but the logits. So only the wanted
  // tokens go on: this moves their rows to the front, in the residual stream and in `values`.
  template <class Value>
  Active keep_wanted(Team& team, Value* values, int64_t width) {
    for (int64_t row = 0; row < tokens.num_wanted && team.rank == 0; row++) {
      if (tokens.wanted[row] == row) continue;
      std::copy_n(residual + tokens.wanted[row] * hidden, hidden, residual + row * hidden);
      std::copy_n(values + tokens.wanted[row] * width, width, values + row * width);
    }
    team.barrier();
    return wanted_rows();
  }

  // The rest of the layer, from `normed` to the next layer's.
  void feed_forward(Team& team, int64_t index, const Active& rows) {
    const Layer& layer = model->layers[index];
    const bool has_input = layer.input_gate.rows;
    if (layer.dense.down.rows) layer.dense.run(team, rows.of(normed), inner, scratch, update);
    if (layer.experts.active) run_experts(team, layer.experts, rows);
    each_row(team, rows, [&](int64_t row) {
      if (layer.experts.active) add_experts(layer, row);
      const float* x = add_update(row, layer.post_mlp_norm);
      if (has_input) feed(row, x, nullptr);
      else leave_layer(index, row, rows.token(row));
    });
    if (has_input) add_layer_input(team, index, rows);
  }

  // Leaves the router's scores in `projected`, and each choice's result in `expert_results`.
  void run_experts(Team& team, const Experts& experts, const Active& rows) {
    const auto norm_again = [&](int64_t row, const float* weight) { feed(row, residual + row * hidden, weight); };
    if (experts.router_norm) each_row(team, rows, [&](int64_t row) { norm_again(row, experts.router_norm); });
    Product(team, {&experts.router, &experts.shared_gate}, rows.of(normed), scratch)
        .into(projected, experts.score_width());
    team.barrier();
    each_row(team, rows, [&](int64_t row) {
      routing.choose(experts, row, projected + row * experts.score_width());
      if (experts.input_norm) norm_again(row, experts.input_norm);
    });
    if (team.rank == 0) routing.sort(experts, rows.count);
    team.barrier();
    experts.each.run(team, routing.input(experts, normed), inner, scratch, expert_results);
  }

  // `update` holds the shared expert's result, if there is one.
  void add_experts(const Layer& layer, int64_t row) const {
    const Experts& experts = layer.experts;
    float *sum = routing.combine(experts, row, expert_results), *own = update + row * hidden;
    norm_in_place(sum, experts.output_norm);
    if (layer.dense.down.rows) {
      const float* gate = projected + row * experts.score_width() + experts.router.width();
      norm_in_place(own, experts.shared_norm);
      add_scaled(experts.shared_gate.rows ? sigmoid(*gate) : 1, own, hidden, sum);
    }
    std::copy_n(sum, hidden, own);
  }

  void add_layer_input(Team& team, int64_t index, const Active& rows) {
    const Layer& layer = model->layers[index];
    const int64_t size = model->layer_inputs.size;
    Product(team, {&layer.input_gate}, rows.of(normed), scratch).each([&](int64_t row, int64_t column, Floats gate) {
      const float* own = layer_inputs + (rows.token(row) * model->num_layers + index) * size;
      store_as(inner + row * size + column, layer.dense.activation(gate, load(own + column)));
    });
    team.barrier();
    Product(team, {&layer.input_out}, rows.of(inner), scratch).into(update, hidden);
    team.barrier();
    each_row(team, rows, [&](int64_t row) {
      add_update(row, layer.input_norm);
      leave_layer(index, row, rows.token(row));
    });
  }

  void leave_layer(int64_t index, int64_t row, int64_t token) const {
    float* x = residual + row * hidden;
    if (const float scale = model->layers[index].output_scale; scale != 1) scale_by(scale, x, hidden, x);
    if (const float* given = given_row(token, index + 1)) add_scaled(1, given, hidden, x);
    feed(row, x, index + 1 == model->num_layers ? model->final_norm : model->layers[index + 1].mixer_norm);
  }

  Decoder* model;
  Batch batches[2];
  Tokens tokens;
  int64_t hidden, last_storing, angle_width;
  std::vector<int32_t> wanted_adapters;
  std::vector<AttentionPlan> plans;
  std::vector<int64_t> plan_of;
  Routing routing;
  float *residual, *update, *projected, *angles, *expert_results, *layer_inputs;
  Operand *normed, *inner;
  char* scratch;
  Buffer<float> float_memory[6];
  Buffer<Operand> operand_memory[2];
  Buffer<char> scratch_memory;
};
