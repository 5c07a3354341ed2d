// Vectors of the processor's own width, in the compiler's vector extensions.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

namespace onnx2jax {

using Index = std::int64_t;

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#else
constexpr int kLanes = 4, kRegisters = 32;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));

constexpr float kInfinity = std::numeric_limits<float>::infinity();

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// It copies the bits, so the word may also hold two bfloat16 or four bytes.
inline Floats broadcast(const float& word) {
  std::int32_t bits;
  std::memcpy(&bits, &word, sizeof bits);
  return (Floats)(Ints{} + bits);
}

using Unaligned = float __attribute__((vector_size(4 * kLanes), aligned(4)));

inline Floats load(const float* from) { return *reinterpret_cast<const Unaligned*>(from); }
inline void store(float* to, Floats x) { *reinterpret_cast<Unaligned*>(to) = x; }

inline Ints lanes_below(Index count) {
  Ints lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes < static_cast<std::int32_t>(std::min<Index>(count, kLanes));
}

// These two touch no memory past the first `count` items. The other lanes load as zeros.
inline Floats load(const float* from, Index count) {
  if (count >= kLanes) return load(from);
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1u << std::max<Index>(count, 0)) - 1, from);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(from, (__m256i)lanes_below(count));
#else
  Floats x{};
  for (int lane = 0; lane < count; ++lane) x[lane] = from[lane];
  return x;
#endif
}

inline void store(float* to, Floats x, Index count) {
  if (count >= kLanes) return store(to, x);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << std::max<Index>(count, 0)) - 1, x);
#else
  for (int lane = 0; lane < count; ++lane) to[lane] = x[lane];
#endif
}

// A NaN in `x` stays one.
inline Floats at_least(Floats x, Floats low) { return low > x ? low : x; }
inline Floats at_most(Floats x, Floats high) { return high < x ? high : x; }
inline Floats greater(Floats a, Floats b) { return b != b ? b : at_least(a, b); }  // a NaN in either wins
inline Floats clipped(Floats x, float low, float high) {
  return at_most(at_least(x, broadcast(low)), broadcast(high));
}

inline float total(Floats x) {
  for (int half = kLanes / 2; half; half /= 2)
    for (int lane = 0; lane < half; ++lane) x[lane] += x[lane + half];
  return x[0];
}

// The coefficients go from the highest power to the constant.
template <class... Rest>
inline Floats polynomial(Floats x, float first, Rest... rest) {
  Floats y = broadcast(first);
  ((y = y * x + rest), ...);
  return y;
}

// Within a last bit or two. The clipped ends give the exponent fields of zero and of infinity.
inline Floats power_of_two(Floats x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // the sum's low bits are the biased exponent
  x = clipped(x, -127, 128);
  Floats rounded = x + kRounder;
  Floats rest = polynomial(x - (rounded - kRounder), 0.000153533996f, 0.00133988876f, 0.00961843734f,
                           0.0555033244f, 0.240226479f, 0.693147203f, 1.0f);
  return rest * (Floats)((Bits)rounded << 23);
}

inline Floats exponential(Floats x) { return power_of_two(x * 1.44269504f); }

template <int kHalf, int... kLane>
inline Floats interleaved(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, ((kHalf * kLanes + kLane) / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Ints{((kHalf * kLanes + kLane) / 2 + kLane % 2 * kLanes)...});
#endif
}

template <int kRounds = kLanes>
[[gnu::always_inline]] inline void transpose_square(Floats (&rows)[kLanes]) {
  constexpr auto kEach = std::make_integer_sequence<int, kLanes>();
  Floats mixed[kLanes];
#pragma GCC unroll 16
  for (int row = 0; row < kLanes / 2; ++row) {
    mixed[2 * row] = interleaved<0>(rows[row], rows[row + kLanes / 2], kEach);
    mixed[2 * row + 1] = interleaved<1>(rows[row], rows[row + kLanes / 2], kEach);
  }
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) rows[row] = mixed[row];
  if constexpr (kRounds > 2) transpose_square<kRounds / 2>(rows);
}

// Turns `rows` x `columns` items about. Each written row has `written` items, with zeros past `rows`.
inline void transpose(const float* from, Index from_step, Index rows, Index columns, float* to, Index to_step,
                      Index written) {
  for (Index row = 0; row < written; row += kLanes)
    for (Index column = 0; column < columns; column += kLanes) {
      Floats square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        square[i] = row + i < rows ? load(from + (row + i) * from_step + column, columns - column) : Floats{};
      transpose_square(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        if (column + i < columns) store(to + (column + i) * to_step + row, square[i], written - row);
    }
}

}  // namespace onnx2jax
