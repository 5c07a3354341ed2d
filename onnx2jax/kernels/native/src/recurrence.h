// A whole sequence of LSTM or GRU steps, with the standard activations and ONNX's order of gates.
#pragma once

#include "operands.h"
#include "output.h"
#include "threads.h"

namespace onnx2jax {

// In the order of `CellKind` in kernels/native/recurrent.py.
enum CellKind { kLstm, kGru, kGruResetAfter };

constexpr Index kMostUnits = 512;

struct Recurrence {
  CellKind kind;
  Index frames, batch, units;
  bool is_reversed;
  const float* inputs;  // [frames][batch][gates * units], projected already
  Weights weights;
  const float* bias;    // a GRU's, for the product with the state
  const float* active;  // [frames][batch], or null; the state holds still where it is zero
  float* outputs;       // [frames][batch][units], and then the hidden state and an LSTM's memory

  void run(xla::ffi::ThreadPool& pool) const {
    const Pieces blocks = Pieces::even(batch, 4 * kTileRows, kTileRows);
    Team(pool, frames * batch * weights.size() / kLanes).run(blocks.count(), [&](Index block) {
      for (Index i = 0; i < frames; ++i) step(is_reversed ? frames - 1 - i : i, blocks[block]);
    });
  }

 private:
  static constexpr Index kRow = 4 * kMostUnits + kPanel, kBlock = 4 * kTileRows * kRow;
  static_assert(3 * kBlock + kMostUnits * kStrip <= kScratchFloats);

  void multiply(const float* left, Index rows, Index first, Index end, float* sums) const {
    for (Index column = first / kPanel * kPanel; column < end; column += kStrip) {
      const Span own = {column, std::min<Index>(kStrip, end - column)};
      const Strip strip = weights.strip(0, {0, units}, own, false, thread_scratch() + 3 * kBlock);
      multiply_rows({nullptr, 1, units, 1, strip, sums + column, kRow}, left, units, rows, own.count);
    }
  }

  void step(Index frame, Span rows) const {
    float *const sums = thread_scratch(), *const later = sums + kBlock, *const reset_states = later + kBlock;
    float* const states = outputs + (frames * batch + rows.first) * units;
    // Gives `use` the place of each vector in the state, its size, and ways to its gates' two terms.
    auto each_vector = [&](auto use) {
      for (Index row = 0, at = frame * batch + rows.first; row < rows.count; ++row, ++at)
        for (Index j = 0; j < units && (!active || active[at]); j += kLanes) {
          auto input = [&](int gate) {
            return load(inputs + at * weights.columns + gate * units + j, units - j);
          };
          auto recalled = [&](int gate) {
            Floats sum =
                load((kind == kGru && gate == 2 ? later : sums) + row * kRow + gate * units + j, units - j);
            return bias ? sum + load(bias + gate * units + j, units - j) : sum;
          };
          use(row * units + j, units - j, input, recalled);
        }
    };
    multiply(states, rows.count, 0, kind == kGru ? 2 * units : weights.columns, sums);
    if (kind == kGru) {
      each_vector([&](Index at, Index size, auto input, auto recalled) {
        store(reset_states + at, sigmoid(input(1) + recalled(1)) * load(states + at, size), size);
      });
      multiply(reset_states, rows.count, 2 * units, weights.columns, later);
    }
    each_vector([&](Index at, Index size, auto input, auto recalled) {
      auto gate = [&](int which) { return sigmoid(input(which) + recalled(which)); };
      if (kind == kLstm) {
        float* own = states + batch * units + at;
        Floats kept = gate(2) * load(own, size) + gate(0) * tanh(input(3) + recalled(3));
        store(own, kept, size);
        return store(states + at, gate(1) * tanh(kept), size);
      }
      Floats update = gate(0),
             candidate = tanh(input(2) + (kind == kGru ? recalled(2) : gate(1) * recalled(2)));
      store(states + at, (1.0f - update) * candidate + update * load(states + at, size), size);
    });
    std::copy_n(states, rows.count * units, outputs + (frame * batch + rows.first) * units);
  }
};

}  // namespace onnx2jax
