// The one tile routine: sums of products for a few rows and columns, held in registers.
//
// It sees 32-bit words. A word is one float32, or neighbouring terms of the sum: two of 16 bits or four
// bytes.
#pragma once

#include <array>

#include "vectors.h"

namespace onnx2jax {

constexpr int kTileRows = 6;
constexpr int kPanel = 16;  // columns, and one cache line
constexpr int kStrip = 64;  // the columns that are worked on together
constexpr int kMostVectors = std::min(kStrip / kLanes, 8);

// A tile of few rows is wider, or each of its few sums would wait for its own last term.
constexpr int tile_vectors(int rows) { return rows > 2 ? kRegisters / 8 : std::min(kMostVectors, 8 / rows); }

struct Float32 {
  using Sums = Floats;
  static Floats add_product(Floats sum, Floats a, Floats b) { return sum + a * b; }
};

#if defined(__AVX2__)
struct Shorts {  // into int32
  using Sums = Bits;
  static Floats add_product(Floats sum, Floats a, Floats b) {
    Bits pairs;
    asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=v"(pairs) : "v"(a), "v"(b));
    return sum;
  }
};
#endif

#if defined(__AVX512F__)
// In assembly, so that the compiler is free to use these extensions nowhere else.
struct Bfloat16 : Float32 {
  static Floats add_product(Floats sum, Floats a, Floats b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};

struct Bytes {  // unsigned times signed, into int32
  using Sums = Bits;
  static Floats add_product(Floats sum, Floats a, Floats b) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};
#endif

// Part of a right-hand matrix, which can be read up to the end of its last panel.
struct Strip {
  const float* data;
  Index row_step, panel_step;

  Index offset(Index column) const { return column / kPanel * panel_step + column % kPanel; }
};

// The sum runs over `segments` of `depth` words each: for a convolution, its taps and their channels.
struct Tile {
  const float* const* starts;  // for each segment, where each row of the left-hand matrix is
  Index segments, depth, step;
  Strip right;
  float* sums;
  Index sums_step;
  bool continues = false;  // it adds to `sums`
  Index starts_step = kTileRows;
  const float* ahead = nullptr;            // a line to prefetch for each word of the sum
  Index ahead_step = 0, second_ahead = 0;  // and how far from it a second line is

  // Each of the first few tiles of a strip fetches one panel of the strip that comes next, if that is known.
  void look_ahead(const Strip& next, Index row) {
    const bool fetches = next.data && row / kTileRows < kStrip / kPanel;
    ahead = fetches ? next.data + row / kTileRows * next.panel_step : nullptr;
    ahead_step = fetches ? next.row_step : 0;
  }
};

template <class Type, int kRows, int kVectors>
void multiply_tile(const Tile& tile, Index column) {
  float* const out = tile.sums + column;
  const Index out_step = tile.sums_step, step = tile.step, end = tile.depth * step;
  Floats sums[kRows][kVectors] = {};  // added to `out` at the end, or a long sum would round badly
  const Strip right = tile.right;
  const float *b = right.data + right.offset(column), *ahead = tile.ahead ? tile.ahead : b;
  const Index ahead_step = tile.ahead_step, second = tile.second_ahead, continues = tile.continues;
  for (Index segment = 0; segment < tile.segments; ++segment) {
    const float* a[kRows];
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) a[row] = tile.starts[segment * tile.starts_step + row];
    for (Index k = 0; k != end; k += step, b += right.row_step, ahead += ahead_step) {
      __builtin_prefetch(ahead, 0, 2);
      __builtin_prefetch(ahead + second, 0, 2);
      Floats columns[kVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) columns[v] = load(b + right.offset(v * kLanes));
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) {
        Floats item = broadcast(a[row][k]);
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) sums[row][v] = Type::add_product(sums[row][v], item, columns[v]);
      }
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    float* const to = out + i / kVectors * out_step + i % kVectors * kLanes;
    const auto own = (typename Type::Sums)sums[i / kVectors][i % kVectors];
    store(to, (Floats)(continues ? own + (typename Type::Sums)load(to) : own));
  }
}

constexpr int rows_of(int form) { return form / kMostVectors + 1; }
constexpr int vectors_of(int form) { return std::min(form % kMostVectors + 1, tile_vectors(rows_of(form))); }

template <class Type, int... kForm>
void multiply(const Tile& tile, int rows, Index columns, std::integer_sequence<int, kForm...>) {
  static constexpr std::array kForms = {&multiply_tile<Type, rows_of(kForm), vectors_of(kForm)>...};
  for (Index column = 0; column < columns; column += tile_vectors(rows) * kLanes) {
    Index vectors = std::min<Index>(ceil_div(columns - column, kLanes), kMostVectors);
    kForms[(rows - 1) * kMostVectors + vectors - 1](tile, column);
  }
}

// The first kTileRows of `rows`, by `columns` rounded up to whole vectors.
template <class Type = Float32>
void multiply(const Tile& tile, Index rows, Index columns) {
  constexpr auto kForms = std::make_integer_sequence<int, kTileRows * kMostVectors>();
  multiply<Type>(tile, std::min<Index>(rows, kTileRows), columns, kForms);
}

// The same for all the rows of a matrix in memory, with one segment.
inline void multiply_rows(Tile tile, const float* left, Index row_step, Index rows, Index columns,
                          const Strip& next = {}) {
  const float* starts[kTileRows];
  tile.starts = starts;
  tile.segments = 1;
  for (Index row = 0; row < rows; row += kTileRows, tile.sums += kTileRows * tile.sums_step) {
    for (int i = 0; i < kTileRows; ++i) starts[i] = left + std::min(row + i, rows - 1) * row_step;
    tile.look_ahead(next, row);
    multiply(tile, rows - row, columns);
  }
}

}  // namespace onnx2jax
