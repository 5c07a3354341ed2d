// The entry points that XLA calls. Each checks its shapes and types, so the kernels need not.

#include "attention.h"
#include "call.h"
#include "channelwise.h"
#include "product.h"
#include "recurrence.h"
#include "winograd.h"

namespace onnx2jax {
namespace {

using ffi::F32;

// A layer's operands are its input, its weights, a bias and a residual.
Output output_of(const Call& call) {
  const Index columns = call.y.shape.back();
  const float *bias = call.optional(2, {columns}), *residual = call.optional(3, call.y.shape);
  const Curve curve = call.choice("curve", kGeluByTanh);
  require(call.y.type == F32 || (!bias && !residual && !curve), "only a float32 result has a finish");
  const float alpha = call.attribute<float>("alpha"), beta = call.attribute<float>("beta");
  return {call.y.data, columns, bias, residual, curve, alpha, beta};
}

Weights weights_of(const Call& call, Layout last, Index batches, Index depth, Index columns) {
  const Tensor b = call.operand(1);
  const Layout layout = call.choice("layout", last);
  const Index terms = 4 / ffi::ByteWidth(b.type);
  const Shape shapes[] = {{batches, depth, columns},
                          {batches, columns, depth},
                          {batches, ceil_div(columns, kPanel), depth, kPanel, terms},
                          {1, ceil_div(depth, kPanel), columns, kPanel, 1}};
  require(b.shape == shapes[layout] && (terms == 1 || layout == kInPanels));
  return {b.data, layout, depth, columns};
}

Index in_words(const Tensor& x, Index items) {
  require(items * ffi::ByteWidth(x.type) % 4 == 0, "the terms of a sum do not fill whole words");
  return items * ffi::ByteWidth(x.type) / 4;
}

bool has_types(const Call& call, ffi::DataType x, ffi::DataType w, ffi::DataType y) {
  return call.operand(0).type == x && call.operand(1).type == w && call.y.type == y;
}

template <class... Arguments>
void multiply_typed(const Call& call, const Arguments&... arguments) {
  if (has_types(call, F32, F32, F32)) return multiply_all<Float32>(call.pool, arguments...);
#if defined(__AVX512F__)
  if (has_types(call, ffi::BF16, ffi::BF16, F32) && __builtin_cpu_supports("avx512bf16"))
    return multiply_all<Bfloat16>(call.pool, arguments...);
  if (has_types(call, ffi::U8, ffi::S8, ffi::S32) && __builtin_cpu_supports("avx512vnni"))
    return multiply_all<Bytes>(call.pool, arguments...);
#endif
  require(false, "this processor has no product for these types");
}

// `[batch, three spatial axes, channels]`, from a tensor that may have fewer.
Shape as_volumes(Shape shape) {
  require(3 <= shape.size() && shape.size() <= 5);
  shape.insert(shape.begin() + 1, 5 - shape.size(), 1);
  return shape;
}

// The attribute holds the kernel, the strides, the dilations and the pads in front, three of each.
Window window_of(const Call& call, const Shape& x, const Shape& y) {
  const auto numbers = call.attribute<ffi::Span<const Index>>("window");
  require(numbers.size() == 12 && call.operand(0).data && x[0] == y[0]);
  for (int i = 0; i < 12; ++i)
    require((i < 9 ? 1 : -INT32_MAX) <= numbers[i] && numbers[i] <= INT32_MAX, "the window is out of range");
  auto at = [](const auto& from, int first) { return Sizes{from[first], from[first + 1], from[first + 2]}; };
  return {at(x, 1), at(y, 1), at(numbers, 0), at(numbers, 3), at(numbers, 6), at(numbers, 9)};
}

// `[batch, rows, depth]` or its transposition, times a batch of weights. The result may group its rows
// freely.
void product(const Call& call) {
  const Tensor a = call.operand(0, 3), &y = call.y;
  const bool transposed = call.attribute<bool>("transposed");
  const Index rows = a[1 + transposed], depth = in_words(a, a[2 - transposed]);
  require(y.shape.size() && y.bytes == 4 * a[0] * rows * y.shape.back());
  require(!transposed || has_types(call, F32, F32, F32));
  const Matrices left = {a.data, a[1], in_words(a, a[2])};
#if defined(__AVX2__)
  if (has_types(call, ffi::S16, ffi::S8, ffi::S32)) {
    require(depth % 2 == 0);
    const WidenedBytes right = {weights_of(call, kInPanels, a[0], depth / 2, y.shape.back())};
    return multiply_all<Shorts>(call.pool, left, right, output_of(call), a[0], false);
  }
#endif
  const Weights right = weights_of(call, a[0] == 1 ? kTurnedPanels : kInPanels, a[0], depth, y.shape.back());
  if (transposed)
    return multiply_all<Float32>(call.pool, Turned<Matrices>{left}, right, output_of(call), a[0], false);
  multiply_typed(call, left, right, output_of(call), a[0], false);
}

// Channels last, with a matrix of `[taps * channels, features]` for each group.
void convolution(const Call& call) {
  const Tensor input = call.operand(0);
  const Shape x = as_volumes(input.shape), y = as_volumes(call.y.shape);
  const Window window = window_of(call, x, y);
  const Index groups = call.attribute<Index>("groups");
  require(groups > 0 && x[4] % groups == 0 && y[4] % groups == 0);
  const Index depth = in_words(input, x[4] / groups);
  const Weights filters = weights_of(call, kInPanels, groups, volume(window.kernel) * depth, y[4] / groups);
  const Output output = output_of(call);
  if (has_types(call, F32, F32, F32) && groups == 1 && Winograd::pays(x[0], depth, window, filters))
    return Winograd(input.data, x[0], depth, window, filters, output).run(call.pool);
  const Patches patches(input.data, x[0], depth * groups, groups, window, 0, true);
  multiply_typed(call, patches, filters, output, groups, true);
}

// The gradient to a convolution's filters, from its input and the gradient to each group of its result.
void filter_gradient(const Call& call) {
  const Tensor input = call.operand(0), slopes = call.operand(1, 6);
  const Shape x = as_volumes(input.shape), y(slopes.shape.begin() + 1, slopes.shape.end());
  const Index groups = slopes[0];
  const Patches patches(input.data, x[0], x[4], groups, window_of(call, x, y), 0, true);
  const Turned<Patches> left = {patches};
  require(has_types(call, F32, F32, F32) && x[4] % groups == 0 && call.y.is({left.rows, groups * y[4]}));
  const Weights right = {slopes.data, kByRows, left.depth, y[4]};
  multiply_all<Float32>(call.pool, left, right, {call.y.data, groups * y[4]}, groups, true);
}

// A depthwise convolution; with no filters, the maximum of each window.
void channelwise(const Call& call) {
  const Tensor input = call.operand(0);
  const Shape x = as_volumes(input.shape), y = as_volumes(call.y.shape);
  const Window window = window_of(call, x, y);
  require(x[4] == y[4] && has_types(call, F32, F32, F32) && volume(window.kernel) <= kMostTaps);
  const float* filters = call.optional(1, {volume(window.kernel), x[4]});
  const float start = filters ? 0 : -kInfinity;
  const Patches patches(input.data, x[0], x[4], 1, window, start, false);
  auto add = [](Floats sum, Floats item, auto weight) { return sum + item * weight(); };
  auto maximum = [](Floats most, Floats item, auto) { return greater(most, item); };
  if (filters) return slide(call.pool, patches, filters, start, output_of(call), add);
  slide(call.pool, patches, filters, start, output_of(call), maximum);
}

// Rows, times `[blocks, bytes of a block, columns]` of codes with their scales and zeros.
void blockwise(const Call& call) {
  const Tensor a = call.operand(0, 2), codes = call.operand(1, 3), scales = call.operand(2),
               zeros = call.operand(3);
  const Index bits = call.attribute<Index>("bits"), columns = codes[2];
  require((bits == 2 || bits == 4 || bits == 8) && codes.type == ffi::U8, "codes have 2, 4 or 8 bits");
  const Index block = codes[1] * 8 / bits, depth = codes[0] * block;
  require(scales.is({codes[0], columns}) && zeros.is(scales.shape));
  require(a.is({a[0], depth}) && call.y.is({a[0], columns}));
  const auto bytes = reinterpret_cast<const std::uint8_t*>(codes.data);
  const BlockWeights right = {bytes, scales.data, zeros.data, bits, block, depth, columns};
  const Matrices left = {a.data, a[0], depth};
  multiply_all<Float32>(call.pool, left, right, {call.y.data, columns}, 1, false);
}

// The least and the greatest of zero and all the items, or NaN.
void span(const Call& call) {
  const Tensor x = call.operand(0);
  require(x.type == F32 && call.y.is({2}));
  Floats low{}, high{};
  for (Index j = 0, size = x.bytes / 4; j < size; j += kLanes) {
    const Floats items = load(x.data + j, size - j);
    low = at_most(low, items), high = greater(high, items);
  }
  for (int lane = 0; lane < kLanes; ++lane)
    low = at_most(low, broadcast(low[lane])), high = greater(high, broadcast(high[lane]));
  call.y.data[0] = std::isnan(high[0]) ? high[0] : low[0];
  call.y.data[1] = high[0];
}

void normalisation(const Call& call) {
  const Tensor x = call.operand(0, 2), scale = call.operand(1);
  const Index size = x[1];
  require(x.type == F32 && call.y.is(x.shape) && scale.is({size}));
  const float *bias = call.optional(2, {size}), epsilon = call.attribute<float>("epsilon");
  const Pieces blocks = {x[0], ceil_div(4096, size)};
  Team(call.pool, 12 * x[0] * ceil_div(size, kLanes)).run(blocks.count(), [&](Index block) {
    for (Index row = blocks[block].first; row < blocks[block].end(); ++row)
      normalise_row(x.data + row * size, size, scale.data, bias, epsilon, call.y.data + row * size);
  });
}

PerScore per_score(const Tensor& x, const Shape& scores) {
  if (!x.data) return {};
  require(x.shape.size() == 4 && x.type == F32);
  Index steps[4];
  for (Index axis = 3, items = 1; axis >= 0; items *= x[axis--]) {
    require(x[axis] == scores[axis] || (x[axis] == 1 && axis < 3));
    steps[axis] = x[axis] == 1 ? 0 : items;
  }
  return {x.data, steps[0], steps[1], steps[2]};
}

// Queries, keys, values, a bias and a mask.
void attention(const Call& call) {
  const Tensor q = call.operand(0, 4), k = call.operand(1, 4), v = call.operand(2, 4);
  require(q.type == F32 && k.is({q[0], v[1], v[2], q[3]}) && v.is({q[0], k[1], k[2], v[3]}));
  require(call.y.is({q[0], q[1], q[2], v[3]}) && q[2] % k[2] == 0 && std::max(q[3], v[3]) <= kLargestHead);
  const Shape scores = {q[0], q[2], q[1], k[1]};
  const PerScore bias = per_score(call.operand(3), scores), mask = per_score(call.operand(4), scores);
  const float scale = call.attribute<float>("scale");
  const ZeroRows zero_rows = call.choice("zero_rows", kUndefinedRows);
  auto heads = [](const Tensor& x) { return Heads{x.data, x[1], x[2], x[3]}; };
  Attention{heads(q), heads(k), heads(v), heads(call.y), bias, mask, scale, zero_rows}.run(call.pool, q[0]);
}

// Frames, weights, a bias, the active frames and the state. The result has each output, then the last state.
void recurrence(const Call& call) {
  const Tensor x = call.operand(0, 3), state = call.operand(4, 3);
  const CellKind kind = call.choice("kind", kGruResetAfter);
  const Index frames = x[0], batch = x[1], units = state[2], parts = kind == kLstm ? 2 : 1;
  require(has_types(call, F32, F32, F32) && units <= kMostUnits && x[2] == (2 + parts) * units);
  require(state.is({parts, batch, units}) && call.y.is({frames + parts, batch, units}));
  const Weights r = weights_of(call, kInPanels, 1, units, x[2]);
  const float *bias = call.optional(2, {x[2]}), *active = call.optional(3, {frames, batch});
  const bool reversed = call.attribute<bool>("reversed");
  std::memcpy(call.y.data + frames * batch * units, state.data, state.bytes);
  Recurrence{kind, frames, batch, units, reversed, x.data, r, bias, active, call.y.data}.run(call.pool);
}

}  // namespace

#pragma GCC visibility push(default)

#define ENTRY(name)                  \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(     \
      onnx2jax_##name, handle<name>, \
      ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().Ret<ffi::AnyBuffer>().Attrs())

ENTRY(product);
ENTRY(convolution);
ENTRY(filter_gradient);
ENTRY(channelwise);
ENTRY(blockwise);
ENTRY(span);
ENTRY(normalisation);
ENTRY(attention);
ENTRY(recurrence);

// Bit 0 says that this processor can run the library, and the next three that it can multiply bfloat16, bytes
// and int16. This function alone must run on any processor.
#if defined(__x86_64__)
extern "C" __attribute__((target("arch=x86-64"))) int onnx2jax_abilities() {
  if (kLanes == 8) return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? 9 : 0;
  if (!__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512bw"))
    return 0;
  return 9 | (__builtin_cpu_supports("avx512bf16") ? 2 : 0) | (__builtin_cpu_supports("avx512vnni") ? 4 : 0);
}
#else
extern "C" int onnx2jax_abilities() { return 1; }
#endif

#pragma GCC visibility pop

}  // namespace onnx2jax
