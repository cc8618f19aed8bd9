// One step's tokens, as batch.py packs and describes them. A span is a run of tokens from one sequence.
#pragma once
#include "team.h"

constexpr int PAGE = 16;

struct Batch {
  const int32_t* positions;     // [token]
  const int32_t* slots;         // [token]: page * PAGE + offset
  const int32_t* span_starts;   // [span + 1]
  const int32_t* page_table;    // [span][table_width]
  const int32_t* state_reads;   // [span]: a slot of recurrent state, or -1 for zeros
  const int32_t* state_writes;  // [token]: a slot, or -1
  const int32_t* coordinates;   // Null, or [token][3]
  const int32_t* horizons;      // Null, or [token]
  int64_t num_tokens, num_spans, table_width, max_window;

  Range tokens_of(int64_t span) const { return {span_starts[span], span_starts[span + 1]}; }
};

// The tokens that a layer computes: all of the batch's, or some of them in order.
struct Rows {
  const int32_t* tokens;  // Null for all.
  int64_t count;

  int64_t token(int64_t row) const { return tokens ? tokens[row] : row; }
  int64_t first_from(int64_t token) const {
    return tokens ? std::lower_bound(tokens, tokens + count, token) - tokens : token;
  }
};
