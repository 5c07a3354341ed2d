// Softmax attention that never holds more than a small block of scores.
//
// Scores are kept transposed, with a query in each lane. Keys and values are then left-hand matrices, which
// are read where they lie, and the softmax needs no sum across lanes.
#pragma once

#include "operands.h"
#include "threads.h"

namespace onnx2jax {

constexpr Index kLargestHead = 1024;

// `[batch][positions][heads][size]`.
struct Heads {
  float* data;
  Index positions, heads, size;

  Index step() const { return heads * size; }
  float* at(Index batch, Index position, Index head) const {
    return data + (batch * positions + position) * step() + head * size;
  }
};

// A tensor that broadcasts to `[batch][heads][queries][keys]`, and has all the keys.
struct PerScore {
  const float* data;
  Index batch_step, head_step, query_step;

  // Gives a function of a key and a lane, both within the block.
  auto block(Index batch, Index head, Span queries, Span keys, float* copy) const {
    const float* first =
        data ? data + batch * batch_step + head * head_step + queries.first * query_step + keys.first
             : nullptr;
    const bool by_query = query_step != 0;
    if (by_query)
      transpose(first, query_step, queries.count, keys.count, copy, kStrip, round_up(queries.count, kLanes));
    return [=](Index key, Index lane) {
      return by_query ? load(copy + key * kStrip + lane) : broadcast(first[key]);
    };
  }
};

// In the order of `ZeroRows` in kernels/attention.py.
enum ZeroRows { kNoRows, kHiddenRows, kUndefinedRows };

class Attention {
 public:
  Heads query, key, value, result;
  PerScore bias, mask;
  float scale;
  ZeroRows zero_rows;

  void run(xla::ffi::ThreadPool& pool, Index batches) const {
    const Pieces queries = {query.positions, kStrip};
    const Index scores = batches * query.heads * key.positions * ceil_div(query.positions, kLanes);
    Team(pool, scores * (key.size + value.size + 16))
        .run(batches * query.heads * queries.count(), [&](Index task) {
          Index head = task / queries.count();
          attend(head / query.heads, head % query.heads, queries[task % queries.count()]);
        });
  }

 private:
  static constexpr Index kKeys = 96;
  static_assert((2 * kLargestHead + 3 * kKeys) * kStrip <= kScratchFloats);

  // For the queries of one vector, over the keys so far.
  struct Running {
    Floats peak = broadcast(-kInfinity), total{}, seen{};
  };

  void attend(Index batch, Index head, Span queries) const {
    float *const scores = thread_scratch(), *const biases = scores + kKeys * kStrip,
                 *const masks = biases + kKeys * kStrip;
    float *const columns = masks + kKeys * kStrip, *const sums = columns + key.size * kStrip;
    const Index shared = head / (query.heads / key.heads), lanes = round_up(queries.count, kLanes);
    transpose(query.at(batch, queries.first, head), query.step(), queries.count, key.size, columns, kStrip,
              lanes);
    Running running[kStrip / kLanes];
    const Pieces pieces = Pieces::even(key.positions, kKeys, kTileRows);
    for (Index piece = 0; piece < pieces.count(); ++piece) {
      const Span keys = pieces[piece];
      Tile tile = {nullptr, 1, key.size, 1, {columns, kStrip, kPanel}, scores, kStrip};
      multiply_rows(tile, key.at(batch, keys.first, shared), key.step(), keys.count, lanes);
      auto bias_at = bias.block(batch, head, queries, keys, biases);
      auto mask_at = mask.block(batch, head, queries, keys, masks);
      for (Index lane = 0; lane < lanes; lane += kLanes) {
        Running& own = running[lane / kLanes];
        Floats peak = own.peak, seen = own.seen, total{};
        for (Index k = 0; k < keys.count; ++k) {
          Floats score = load(scores + k * kStrip + lane) * scale;
          if (bias.data) score += bias_at(k, lane);
          if (mask.data) {
            score = mask_at(k, lane) != 0.0f ? score : broadcast(-kInfinity);
            seen = at_least(seen, mask_at(k, lane));
          }
          store(scores + k * kStrip + lane, score);
          peak = at_least(peak, score);
        }
        const Floats shift = peak == -kInfinity ? Floats{} : peak, fading = exponential(own.peak - shift);
        for (Index k = 0; k < keys.count; ++k) {
          Floats power = exponential(load(scores + k * kStrip + lane) - shift);
          store(scores + k * kStrip + lane, power);
          total += power;
        }
        own = {peak, own.total * fading + total, seen};
        for (Index i = 0; piece && i < value.size; ++i)
          store(sums + i * kStrip + lane, load(sums + i * kStrip + lane) * fading);
      }
      tile = {nullptr, 1, keys.count, value.step(), {scores, kStrip, kPanel}, sums, kStrip, piece > 0};
      multiply_rows(tile, value.at(batch, keys.first, shared), 1, value.size, lanes);
    }
    for (Index lane = 0; lane < lanes; lane += kLanes) divide(sums + lane, running[lane / kLanes]);
    transpose(sums, kStrip, value.size, queries.count, result.at(batch, queries.first, head), result.step(),
              value.size);
  }

  void divide(float* sums, const Running& own) const {
    Ints is_zero{};
    if (zero_rows == kUndefinedRows) is_zero = ~(own.total > 0.0f);
    if (zero_rows == kHiddenRows) is_zero = own.total == 0.0f;
    if (zero_rows == kNoRows && mask.data) is_zero = own.seen == 0.0f;
    const Floats inverse = 1.0f / own.total;
    for (Index i = 0; i < value.size; ++i)
      store(sums + i * kStrip, is_zero ? Floats{} : load(sums + i * kStrip) * inverse);
  }
};

}  // namespace onnx2jax
