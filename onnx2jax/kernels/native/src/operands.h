// The ways in which the two sides of a product can lie in memory.
//
// A left-hand side says where its rows start, and is only copied if it is turned. A right-hand side gives
// strips.
#pragma once

#include <array>
#include <vector>

#include "tile.h"

namespace onnx2jax {

struct Span {
  Index first, count;

  Index end() const { return first + count; }
};

// The pieces of `size` items that make up `items`.
struct Pieces {
  Index items, size;

  Index count() const { return ceil_div(items, size); }
  Span operator[](Index i) const { return {i * size, std::min(size, items - i * size)}; }

  Span after(Span last) const { return {last.end(), std::min(size, items - last.end())}; }

  static Pieces even(Index items, Index largest, Index unit = 1) {
    return {items, round_up(ceil_div(items, ceil_div(items, largest)), unit)};
  }
};

// `locate` fills a table of `[segments][rows]`, with room for whole tiles.
constexpr Index table_step(Index rows) { return round_up(rows, kTileRows); }

// A batch of matrices.
struct Matrices {
  const float* data;
  Index rows, depth;
  static constexpr Index segments = 1, step = 1;

  void locate(const float** table, Index batch, Span own, Span, Span words) const {
    const float* first = data + (batch * rows + own.first) * depth + words.first;
    for (Index row = 0; row < own.count; ++row) table[row] = first + row * depth;
  }
};

using Sizes = std::array<Index, 3>;

inline Index volume(const Sizes& sizes) { return sizes[0] * sizes[1] * sizes[2]; }

inline Sizes unravelled(Index index, const Sizes& sizes) {
  return {index / (sizes[1] * sizes[2]) % sizes[0], index / sizes[2] % sizes[1], index % sizes[2]};
}

// A window over three spatial axes. Signals and pictures have leading axes of size 1.
struct Window {
  Sizes input, output, kernel, strides, dilations, pads;

  Index offset(const Sizes& at) const { return (at[0] * input[1] + at[1]) * input[2] + at[2]; }

  Sizes corner(const Sizes& position) const {
    Sizes at;
    for (int axis = 0; axis < 3; ++axis) at[axis] = position[axis] * strides[axis] - pads[axis];
    return at;
  }

  Sizes reach(Index tap) const {
    Sizes at = unravelled(tap, kernel);
    for (int axis = 0; axis < 3; ++axis) at[axis] *= dilations[axis];
    return at;
  }

  bool holds(const Sizes& corner, const Sizes& reach) const {
    auto inside = [&](int i) -> int { return std::uint64_t(corner[i] + reach[i]) < std::uint64_t(input[i]); };
    return inside(0) & inside(1) & inside(2);
  }

  bool stays_inside() const {
    Sizes last = corner({output[0] - 1, output[1] - 1, output[2] - 1});
    return holds(corner({}), {}) && holds(last, reach(volume(kernel) - 1));
  }
};

// The patches of a channels-last tensor: a row for each output position, and a segment for each tap.
// Its batch is the groups of channels.
class Patches {
 public:
  Index rows, segments, depth;
  static constexpr Index step = 1;

  Patches(const float* x, Index images, Index channels, Index groups, Window window, float outside,
          bool may_join_taps)
      : rows(images * volume(window.output)), depth(channels / groups), x_(x), channels_(channels) {
    // With no padding, a row of taps is one run in memory.
    if (may_join_taps && groups == 1 && window.dilations[2] == 1 && window.stays_inside())
      depth *= std::exchange(window.kernel[2], 1);
    window_ = window;
    segments = volume(window.kernel);
    outside_.assign(depth, outside);
    for (Index tap = 0; tap < segments; ++tap)
      taps_.push_back({window.reach(tap), window.offset(window.reach(tap)) * channels});
  }

  // A line of positions at a time, along which each tap moves by a fixed step.
  void locate(const float** table, Index group, Span own, Span taps, Span words) const {
    const Index stride = window_.strides[2], width = window_.input[2], pace = stride * channels_;
    const float* const outside = outside_.data();
    for (Index row = 0, end; row < own.count; row = end) {
      const Sizes position = unravelled(own.first + row, window_.output), corner = window_.corner(position);
      const Index image = (own.first + row) / volume(window_.output);
      const Index start =
          (image * volume(window_.input) + window_.offset(corner)) * channels_ + group * depth + words.first;
      end = std::min(own.count, row + window_.output[2] - position[2]);
      for (Index i = 0; i < taps.count; ++i) {
        const Tap& tap = taps_[taps.first + i];
        const std::uint64_t room =
            window_.holds({corner[0], corner[1], -tap.reach[2]}, tap.reach) ? width : 0;
        Index place = corner[2] + tap.reach[2], at = start + tap.offset;
        const float** entry = table + i * table_step(own.count);
        for (Index r = row; r < end; ++r, place += stride, at += pace)
          entry[r] = std::uint64_t(place) < room ? x_ + at : outside;
      }
    }
  }

 private:
  struct Tap {
    Sizes reach;
    Index offset;
  };

  const float* x_;
  Index channels_;
  Window window_;
  std::vector<Tap> taps_;
  std::vector<float> outside_;
};

// In the order of `WeightOrder` in kernels/native/layers.py.
enum Layout { kByRows, kByColumns, kInPanels, kTurnedPanels };

// A batch of right-hand matrices. Panels are `[panels][depth][kPanel]`, and end in zeros.
// Turned panels are those of the transposition of one matrix.
struct Weights {
  const float* data;
  Layout layout;
  Index depth, columns;

  Index size() const { return depth * (layout == kInPanels ? round_up(columns, kPanel) : columns); }

  // Where the strip lies, if its rows are runs in memory.
  Strip source(Index batch, Index row, Index column) const {
    const float* own = data + batch * size();
    if (layout == kByColumns || layout == kTurnedPanels) return {};
    if (layout == kByRows) return {own + row * columns + column, columns, kPanel};
    return {own + column * depth + row * kPanel, kPanel, depth * kPanel};
  }

  // Rows that are far apart crowd each other out of the cache, so a strip that is read often is copied.
  Strip strip(Index batch, Span rows, Span own, bool is_read_often, float* copy) const {
    Strip lying = source(batch, rows.first, own.first);
    bool is_whole = own.count % kPanel == 0, is_scattered = is_read_often && columns > kStrip;
    if (layout == kInPanels || (layout == kByRows && is_whole && !is_scattered)) return lying;
    Index width = round_up(own.count, kPanel);
    if (layout == kByColumns) {
      transpose(data + batch * size() + own.first * depth + rows.first, depth, own.count, rows.count, copy,
                width, width);
    } else if (layout == kTurnedPanels) {
      for (Index k = 0; k < rows.count; k += kPanel)
        transpose(data + (rows.first + k) * columns + own.first * kPanel, kPanel, own.count,
                  std::min<Index>(kPanel, rows.count - k), copy + k * width, width, width);
    } else {
      for (Index k = 0; k < rows.count; ++k)
        for (Index j = 0; j < width; j += kLanes)
          store(copy + k * width + j, load(lying.data + k * columns + j, own.count - j));
    }
    return {copy, width, kPanel};
  }
};

// Panels of int8, read as int16. Without VNNI, the processor's sums of byte products would saturate.
struct WidenedBytes {
  const Weights bytes;
  const Index depth = 2 * bytes.depth, columns = bytes.columns;
  static constexpr Layout layout = kByRows;

  Strip source(Index, Index, Index) const { return {}; }

  Strip strip(Index batch, Span rows, Span own, bool, float* copy) const {
    const Strip from = bytes.source(batch, rows.first / 2, own.first);
    for (Index j = 0; j < own.count; j += kLanes)
      for (Index k = 0; k < rows.count; k += 2) {
        const Bits word = (Bits)load(from.data + from.offset(j) + k / 2 * kPanel);
        auto term = [&](int byte) { return (Bits)((Ints)(word << (24 - 8 * byte)) >> 24); };
        store(copy + k * kStrip + j, (Floats)((term(0) & 0xffff) | term(1) << 16));
        store(copy + (k + 1) * kStrip + j, (Floats)((term(2) & 0xffff) | term(3) << 16));
      }
    return {copy, kStrip, kPanel};
  }
};

// Codes of 2, 4 or 8 bits in `[depth * bits / 8][columns]` bytes. Each block of rows has scales and zeros.
struct BlockWeights {
  const std::uint8_t* codes;
  const float *scales, *zeros;
  Index bits, block, depth, columns;
  static constexpr Layout layout = kByRows;

  Strip source(Index, Index, Index) const { return {}; }

  Strip strip(Index, Span rows, Span own, bool, float* copy) const {
    const Index per_byte = 8 / bits, mask = (1 << bits) - 1;
    for (Index k = rows.first; k < rows.end();) {
      const Index parameters = k / block * columns + own.first,
                  end = std::min(round_up(k + 1, block), rows.end());
      for (Index j = 0; j < round_up(own.count, kPanel); j += kLanes) {
        Floats scale = load(scales + parameters + j, own.count - j),
               zero = load(zeros + parameters + j, own.count - j);
        const std::uint8_t* bytes = codes + k / per_byte * columns + own.first + j;
        for (Index row = k; row < end; bytes += columns) {
          Ints packed = widened(bytes, own.count - j);
          for (Index i = 0; i < per_byte; ++i, ++row, packed >>= static_cast<int>(bits)) {
            Floats code = __builtin_convertvector(packed & static_cast<int>(mask), Floats);
            store(copy + (row - rows.first) * kStrip + j, (code - zero) * scale);
          }
        }
      }
      k = end;
    }
    return {copy, kStrip, kPanel};
  }

 private:
  static Ints widened(const std::uint8_t* bytes, Index count) {
#if defined(__AVX512F__)
    if (count >= kLanes)
      return (Ints)_mm512_maskz_cvtepu8_epi32(0xffff, _mm_loadu_si128((const __m128i*)bytes));
#elif defined(__AVX2__)
    if (count >= kLanes) return (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)bytes));
#endif
    Ints x{};
    for (int lane = 0; lane < std::min<Index>(count, kLanes); ++lane) x[lane] = bytes[lane];
    return x;
  }
};

}  // namespace onnx2jax
