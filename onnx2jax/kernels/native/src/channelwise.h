// Kernels with no sum over channels: depthwise convolution, maximum pooling and layer normalisation.
#pragma once

#include <cmath>

#include "operands.h"
#include "output.h"
#include "threads.h"

namespace onnx2jax {

constexpr Index kMostTaps = 2048;

// Folds each window with `combine(so_far, item, weight)`. The weights are `[taps][channels]`, or null.
template <class Combine>
void slide(xla::ffi::ThreadPool& pool, const Patches& patches, const float* weights, float start,
           const Output& output, Combine combine) {
  constexpr Index kColumns = 256, kRows = 48;
  static_assert(kTileRows * kColumns + 2 * kRows * kMostTaps <= kScratchFloats);
  const Index channels = patches.depth, taps = patches.segments;
  const Pieces blocks = {patches.rows, kRows};
  Team(pool, 2 * patches.rows * (taps + 2) * ceil_div(channels, kLanes))
      .run(blocks.count(), [=, &patches](Index block) {
        const Span own = blocks[block];
        const Index step = table_step(own.count);
        float* const results = thread_scratch();
        auto const table = reinterpret_cast<const float**>(results + kTileRows * kColumns);
        patches.locate(table, 0, own, {0, taps}, {0, channels});
        for (Index tap = 0; tap < taps; ++tap)
          std::fill(table + tap * step + own.count, table + (tap + 1) * step, table[0]);
        // Several vectors at a time share the loads of the addresses.
        auto fold = [=](Index row, Index column, auto vectors, auto fetch) {
          constexpr int kVectors = decltype(vectors)::value;
          Floats folded[kTileRows * kVectors];
#pragma GCC unroll 12
          for (Floats& item : folded) item = broadcast(start);
          for (Index tap = 0; tap < taps; ++tap)
#pragma GCC unroll 12
            for (int i = 0; i < kTileRows * kVectors; ++i) {
              const Index at = column + i % kVectors * kLanes;
              folded[i] = combine(folded[i], fetch(table[tap * step + row + i / kVectors] + at),
                                  [&] { return fetch(weights + tap * channels + at); });
            }
#pragma GCC unroll 12
          for (int i = 0; i < kTileRows * kVectors; ++i)
            store(results + i / kVectors * kColumns + column % kColumns + i % kVectors * kLanes, folded[i]);
        };
        for (Index row = 0; row < own.count; row += kTileRows)
          for (Index first = 0; first < channels; first += kColumns) {
            const Index end = std::min(first + kColumns, channels),
                        rows = std::min<Index>(kTileRows, own.count - row);
            Index j = first;
            for (; j + 2 * kLanes <= end; j += 2 * kLanes)
              fold(row, j, std::integral_constant<int, 2>(), [](const float* at) { return load(at); });
            for (; j < end; j += kLanes)
              fold(row, j, std::integral_constant<int, 1>(),
                   [count = end - j](const float* at) { return load(at, count); });
            output.write(results, kColumns, own.first + row, rows, first, end - first);
          }
      });
}

inline void normalise_row(const float* x, Index size, const float* scale, const float* bias, float epsilon,
                          float* y) {
  auto sum_of = [&](auto term) {
    Floats even{}, odd{};
    Index j = 0;
    for (; j + 2 * kLanes <= size; j += 2 * kLanes)
      even += term(load(x + j)), odd += term(load(x + j + kLanes));
    for (; j < size; j += kLanes) even += lanes_below(size - j) ? term(load(x + j, size - j)) : Floats{};
    return total(even + odd);
  };
  // The second sum makes the mean of equal items exact, since a tiny deviation would magnify its last bit.
  const float rough = sum_of([](Floats items) { return items; }) / size;
  const float mean = rough + sum_of([&](Floats items) { return items - rough; }) / size;
  const float variance = sum_of([&](Floats items) { return (items - mean) * (items - mean); }) / size;
  const float inverse = 1 / std::sqrt(variance + epsilon);
  for (Index j = 0; j < size; j += kLanes) {
    Floats scaled = (load(x + j, size - j) - mean) * inverse * load(scale + j, size - j);
    store(y + j, bias ? scaled + load(bias + j, size - j) : scaled, size - j);
  }
}

}  // namespace onnx2jax
