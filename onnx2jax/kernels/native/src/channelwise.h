// Kernels with no sum over channels: depthwise convolution, maximum pooling and layer normalisation.
#pragma once

#include <cmath>

#include "operands.h"
#include "output.h"
#include "threads.h"

namespace onnx2jax {

constexpr Index kMostTaps = 4096;

// Folds each window with `combine(so_far, item, weight)`. The weights are `[taps][channels]`, or null.
template <class Combine>
void slide(xla::ffi::ThreadPool& pool, const Patches& patches, const float* weights, float start,
           const Output& output, Combine combine) {
  constexpr Index kColumns = 1024;
  static_assert(kTileRows * (kColumns + 2 * kMostTaps) <= kScratchFloats);
  const Index channels = patches.depth, taps = patches.segments;
  Team team(pool, 2 * patches.rows * (taps + 2) * ceil_div(channels, kLanes));
  team.split(patches.rows, kTileRows, [&](Index first, Index count) {
    float* const results = thread_scratch();
    auto const table = reinterpret_cast<const float**>(results + kTileRows * kColumns);
    // Two vectors at a time share the loads of the addresses.
    auto fold = [&](Index column, Index place, auto vectors, auto fetch) {
      constexpr int kVectors = decltype(vectors)::value;
      Floats folded[kTileRows][kVectors];
#pragma GCC unroll 12
      for (int i = 0; i < kTileRows * kVectors; ++i) folded[i / kVectors][i % kVectors] = broadcast(start);
      for (Index tap = 0; tap < taps; ++tap)
#pragma GCC unroll 2
        for (int v = 0; v < kVectors; ++v) {
          Floats weight = weights ? fetch(weights + tap * channels + column + v * kLanes) : Floats{};
#pragma GCC unroll 6
          for (int row = 0; row < kTileRows; ++row)
            folded[row][v] =
                combine(folded[row][v], fetch(table[tap * kTileRows + row] + column + v * kLanes), weight);
        }
#pragma GCC unroll 12
      for (int i = 0; i < kTileRows * kVectors; ++i)
        store(results + i / kVectors * kColumns + place + i % kVectors * kLanes,
              folded[i / kVectors][i % kVectors]);
    };
    for (Index row = first; row < first + count; row += kTileRows) {
      const Index rows = std::min<Index>(kTileRows, first + count - row);
      patches.locate(table, 0, {row, rows}, {0, taps}, 0);
      for (Index tap = 0; rows < kTileRows && tap < taps; ++tap)
        std::fill_n(table + tap * kTileRows + rows, kTileRows - rows, table[0]);
      for (Index column = 0; column < channels; column += kColumns) {
        const Index columns = std::min(kColumns, channels - column);
        Index j = 0;
        for (; j + 2 * kLanes <= columns; j += 2 * kLanes)
          fold(column + j, j, std::integral_constant<int, 2>(), [](const float* at) { return load(at); });
        for (; j < columns; j += kLanes)
          fold(column + j, j, std::integral_constant<int, 1>(),
               [&](const float* at) { return load(at, columns - j); });
        output.write(results, kColumns, row, rows, column, columns);
      }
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
