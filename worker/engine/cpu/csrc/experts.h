// A mixture of experts. Tokens are sorted by the experts that they chose, so each expert that is used is read once.
#pragma once
#include <utility>

#include "matmul.h"

struct FeedForward {
  Matrix gate, up, down;
  Activation activation;

  int64_t scratch_bytes(bool is_gathered) const {
    return std::max(product_bytes({&gate, &up}, is_gathered), product_bytes({&down}));
  }

  // out = down(activation(gate(input), up(input)))
  void run(Team& team, Input input, Operand* inner, char* scratch, float* out) const {
    Product(team, {&gate, &up}, input, scratch).in_pairs([&](int64_t row, int64_t column, Floats one, Floats other) {
      store_as(inner + row * down.depth + column, activation(one, other));
    });
    team.barrier();
    input.x = inner, input.places = nullptr;
    Product(team, {&down}, input, scratch).into(out, down.rows);
    team.barrier();
  }
};

// spec.py says what each part is. Those that a family lacks are null.
struct Experts {
  Matrix router, shared_gate;
  FeedForward each;  // The first expert. In each matrix, the panels of the others follow its own.
  const float *router_norm, *input_norm, *output_norm, *shared_norm, *scales;
  int64_t active, is_normalized;  // `active` is 0 in a layer without experts.

  int64_t count() const { return router.rows; }
  int64_t score_width() const { return router.width() + shared_gate.width(); }
};

// Which experts each row goes through. A choice is a row's expert of one rank, numbered row * active + rank.
class Routing {
 public:
  void prepare(int64_t most_choices, int64_t most_experts) {
    for (auto* list : {&chosen, &places}) list->resize(most_choices);
    weights.resize(most_choices), next_place.resize(most_experts), groups.reserve(most_experts);
  }

  // Overwrites the scores. Whatever they are, even NaN, it picks experts that exist.
  void choose(const Experts& experts, int64_t row, float* scores) {
    const int64_t count = experts.count(), active = experts.active;
    const float peak = *std::max_element(scores, scores + count);
    float total = 0;
    for (int64_t expert = 0; expert < count && !experts.is_normalized; expert++)
      total += std::exp(scores[expert] - peak);
    for (int64_t choice = row * active; choice < (row + 1) * active; choice++) {
      float* best = std::max_element(scores, scores + count);
      chosen[choice] = best - scores, weights[choice] = std::exp(*best - peak), *best = -INFINITY;
      if (experts.is_normalized) total += weights[choice];
    }
    for (int64_t choice = row * active; choice < (row + 1) * active; choice++)
      weights[choice] *= (experts.scales ? experts.scales[chosen[choice]] : 1) / total;
  }

  // For one thread, once every row has chosen.
  void sort(const Experts& experts, int64_t rows) {
    choices = rows * experts.active;
    std::fill(next_place.begin(), next_place.end(), 0);
    for (int64_t choice = 0; choice < choices; choice++) next_place[chosen[choice]]++;
    groups.clear();
    for (int64_t expert = 0, first = 0, tiles = 0; expert < experts.count(); expert++) {
      if (const int64_t count = std::exchange(next_place[expert], first)) {
        groups.push_back({expert, first, count, tiles});
        first += count, tiles += groups.back().tiles();
      }
    }
    for (int64_t choice = 0; choice < choices; choice++) places[choice] = next_place[chosen[choice]]++;
  }

  Input input(const Experts& experts, const Operand* x) const {
    return {x, choices, nullptr, &groups, places.data(), experts.active};
  }

  // A row's weighted sum, in the order of its own choices so that other rows have no say. It overwrites one of them.
  float* combine(const Experts& experts, int64_t row, float* results) const {
    const int64_t size = experts.each.down.rows, first = row * experts.active;
    float* sum = results + places[first] * size;
    scale_by(weights[first], sum, size, sum);
    for (int64_t choice = first + 1; choice < first + experts.active; choice++)
      add_scaled(weights[choice], results + places[choice] * size, size, sum);
    return sum;
  }

 private:
  int64_t choices;
  std::vector<int32_t> chosen, places;  // [choice]: its expert, and its place once sorted.
  std::vector<float> weights;           // [choice]
  std::vector<int64_t> next_place;      // [expert]
  std::vector<Group> groups;
};
