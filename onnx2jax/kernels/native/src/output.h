// Writes sums out, with the bias, the residual and the activation applied while they are in the cache.
#pragma once

#include "vectors.h"

namespace onnx2jax {

// In the order of `Curve` in kernels/finishing.py.
enum Curve { kNone, kClip, kLeaky, kSwish, kHardSwish, kGelu, kGeluByTanh };

inline Floats times_sigmoid(Floats x, Floats of) { return x / (1.0f + exponential(-of)); }

inline Floats sigmoid(Floats x) { return times_sigmoid(broadcast(1), x); }

// Near zero the quotient would cancel, so Taylor's series takes over.
inline Floats tanh(Floats x) {
  Floats series = x * polynomial(x * x, 62.0f / 2835, -17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f);
  return x * x < 0.0625f ? series : times_sigmoid(broadcast(2), x + x) - 1.0f;
}

// The polynomial is a minimax fit to the logarithm of the normal distribution's tail.
inline Floats gelu(Floats x) {
  Floats size = (Floats)((Ints)x & 0x7fffffff);
  Floats logarithm = polynomial(size, -1.44404018e-06f, 2.35323934e-05f, -0.000115424231f, -0.000294950031f,
                                0.0072498513f, -0.0526087049f, -0.459177577f, -1.15110787f, -1.0f);
  Floats tail = size > 6.0f ? Floats{} : power_of_two(logarithm);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

struct Output {
  float* y;
  Index step;  // from row to row, in `y` and in `residual`
  const float* bias = nullptr;
  const float* residual = nullptr;
  Curve curve = kNone;
  float alpha = 0, beta = 0;

  // `sums` can be read up to a whole number of vectors in each row.
  void write(const float* sums, Index sums_step, Index row, Index rows, Index column, Index columns) const {
    if (!bias && !residual && !curve) {  // integer sums must meet no float arithmetic, not even an added zero
      for (Index i = 0; i < rows; ++i)
        for (Index j = 0; j < columns; j += kLanes)
          store(y + (row + i) * step + column + j, load(sums + i * sums_step + j), columns - j);
      return;
    }
    auto each = [=, own = *this](auto activate) __attribute__((always_inline)) {
      for (Index i = 0; i < rows; ++i)
        for (Index j = 0, at = (row + i) * own.step + column; j < columns; j += kLanes) {
          Floats x = load(sums + i * sums_step + j);
          if (own.bias) x += load(own.bias + column + j, columns - j);
          if (own.residual) x += load(own.residual + at + j, columns - j);
          store(own.y + at + j, activate(x), columns - j);
        }
    };
    switch (const float a = alpha, b = beta; curve) {
      case kClip:
        return each([=](Floats x) { return clipped(x, a, b); });
      case kLeaky:
        return each([=](Floats x) { return x < 0.0f ? a * x : x; });
      case kSwish:
        return each([=](Floats x) { return times_sigmoid(x, a * x); });
      case kHardSwish:
        return each([=](Floats x) { return x * clipped(a * x + b, 0, 1); });
      case kGelu:
        return each([](Floats x) { return gelu(x); });
      case kGeluByTanh:
        return each([](Floats x) { return times_sigmoid(x, x * (1.59576912f + 0.0713548163f * x * x)); });
      default:
        return each([](Floats x) { return x; });
    }
  }
};

}  // namespace onnx2jax
