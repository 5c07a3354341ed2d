// Winograd's F(2x2, 3x3): a 3x3 convolution with 16 products for each 2x2 patch of outputs, in place of 36.
//
// The filters are transformed on the way too, so they are stored like any others.
#pragma once

#include "operands.h"
#include "output.h"
#include "threads.h"

namespace onnx2jax {

class Winograd {
 public:
  Winograd(const float* x, Index images, Index channels, const Window& window, const Weights& filters,
           const Output& output)
      : window_(window),
        channels_(channels),
        filters_(filters),
        output_(output),
        patches_(x, images, channels, 1, over_patches(window), 0, false) {}

  // With few channels or patches, the transforms cost more than they save.
  static bool pays(Index images, Index channels, const Window& window, const Weights& filters) {
    constexpr Sizes kOnes = {1, 1, 1};
    bool fits = window.kernel == Sizes{1, 3, 3} && window.strides == kOnes && window.dilations == kOnes;
    bool in_place =
        filters.layout == kInPanels || (filters.layout == kByRows && filters.columns % kPanel == 0);
    Index patches = images * volume(over_patches(window).output);
    return fits && in_place && std::min(channels, filters.columns) >= 24 && patches >= 16;
  }

  void run(xla::ffi::ThreadPool& pool) const {
    Team team(pool, 16 * patches_.rows * channels_ * ceil_div(filters_.columns, kLanes));
    Pieces patches = Pieces::even(patches_.rows, kPatches, kTileRows), columns = {filters_.columns, kStrip};
    const Index down = patches.count(), across = columns.count();
    team.run(down * across, [&](Index task) {
      bool by_rows = patches_.rows > filters_.columns;
      convolve(patches[by_rows ? task / across : task % down],
               columns[by_rows ? task % across : task / down]);
    });
  }

 private:
  static constexpr Index kPatches = 54, kChannels = 32;
  // A line more than is needed, so that the 16 planes do not meet in the same sets of the cache.
  static constexpr Index kPlane = kPatches * kStrip + 16, kFilterPlane = kChannels * kStrip + 16;
  static_assert(16 * (2 * kPlane + kFilterPlane + 2 * kPatches) <= kScratchFloats && kChannels <= kStrip);

  static Window over_patches(Window window) {
    window.kernel = {1, 4, 4};
    window.strides = {1, 2, 2};
    window.output = {window.output[0], ceil_div(window.output[1], 2), ceil_div(window.output[2], 2)};
    return window;
  }

  void convolve(Span patches, Span columns) const {
    float *const inputs = thread_scratch(), *const sums = inputs + 16 * kPlane,
                 *const filters = sums + 16 * kPlane;
    auto const table = reinterpret_cast<const float**>(filters + 16 * kFilterPlane);
    const Pieces pieces = Pieces::even(channels_, kChannels, kPanel);
    for (Index piece = 0; piece < pieces.count(); ++piece) {
      const Span channels = pieces[piece];
      patches_.locate(table, 0, patches, {0, 16}, channels);
      spread_inputs(table, patches.count, channels.count, inputs);
      spread_filters(channels, columns, filters);
      for (int plane = 0; plane < 16; ++plane) {
        Strip right = {filters + plane * kFilterPlane, kStrip, kPanel};
        Tile tile = {nullptr, 1, channels.count, 1, right, sums + plane * kPlane, kStrip, piece > 0};
        const Index column = channels.end() < channels_ ? columns.first : columns.end() % filters_.columns;
        const Strip next =
            plane < 9 ? filters_.source(0, plane * channels_ + channels.end() % channels_, column) : Strip{};
        multiply_rows(tile, inputs + plane * kPlane, kStrip, patches.count, columns.count, next);
      }
    }
    for (Index patch = 0; patch < patches.count; ++patch)
      collect(sums + patch * kStrip, patches.first + patch, columns);
  }

  static void spread_inputs(const float* const* table, Index patches, Index channels, float* to) {
    auto spread = [](const Floats(&d)[4]) {
      return std::array{d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]};
    };
    for (Index patch = 0; patch < patches; ++patch)
      for (Index j = 0; j < channels; j += kLanes) {
        auto at = [&, step = table_step(patches)](int i) {
          return load(table[i * step + patch] + j, channels - j);
        };
        std::array<Floats, 4> rows[4];
#pragma GCC unroll 4
        for (int y = 0; y < 4; ++y)
          rows[y] = spread({at(4 * y), at(4 * y + 1), at(4 * y + 2), at(4 * y + 3)});
        spread_columns(spread, rows, to + patch * kStrip + j, kPlane, std::make_index_sequence<4>());
      }
  }

  void spread_filters(Span channels, Span columns, float* to) const {
    auto spread = [](const Floats(&g)[3]) {
      return std::array{g[0], (g[0] + g[2] + g[1]) * 0.5f, (g[0] + g[2] - g[1]) * 0.5f, g[2]};
    };
    const Strip from = filters_.source(0, channels.first, columns.first);
    for (Index k = 0; k < channels.count; ++k)
      for (Index j = 0; j < columns.count; j += kLanes) {
        auto at = [&](int tap) {
          return load(from.data + (tap * channels_ + k) * from.row_step + from.offset(j));
        };
        std::array<Floats, 4> rows[3];
#pragma GCC unroll 3
        for (int y = 0; y < 3; ++y) rows[y] = spread({at(3 * y), at(3 * y + 1), at(3 * y + 2)});
        spread_columns(spread, rows, to + k * kStrip + j, kFilterPlane, std::make_index_sequence<3>());
      }
  }

  template <class Spread, std::size_t... kRow>
  static void spread_columns(Spread spread, const std::array<Floats, 4>* rows, float* to, Index plane,
                             std::index_sequence<kRow...>) {
#pragma GCC unroll 4
    for (int x = 0; x < 4; ++x) {
      std::array<Floats, 4> column = spread({rows[kRow][x]...});
#pragma GCC unroll 4
      for (int y = 0; y < 4; ++y) store(to + (4 * y + x) * plane, column[y]);
    }
  }

  void collect(const float* sums, Index patch, Span columns) const {
    alignas(64) float corners[2][2][kStrip];
    for (Index j = 0; j < columns.count; j += kLanes) {
      Floats rows[4][2];
#pragma GCC unroll 4
      for (int y = 0; y < 4; ++y) {
        auto m = [&](int x) { return load(sums + (4 * y + x) * kPlane + j); };
        rows[y][0] = m(0) + m(1) + m(2);
        rows[y][1] = m(1) - m(2) - m(3);
      }
#pragma GCC unroll 2
      for (int x = 0; x < 2; ++x) {
        store(corners[0][x] + j, rows[0][x] + rows[1][x] + rows[2][x]);
        store(corners[1][x] + j, rows[1][x] - rows[2][x] - rows[3][x]);
      }
    }
    const Index height = window_.output[1], width = window_.output[2];
    const Index down = ceil_div(height, 2), across = ceil_div(width, 2);
    const Index image = patch / (down * across), top = patch / across % down * 2, left = patch % across * 2;
    for (Index y = top; y < std::min(top + 2, height); ++y)
      output_.write(corners[y - top][0], kStrip, (image * height + y) * width + left,
                    std::min<Index>(2, width - left), columns.first, columns.count);
  }

  const Window window_;
  const Index channels_;
  const Weights& filters_;
  const Output& output_;
  const Patches patches_;
};

}  // namespace onnx2jax
