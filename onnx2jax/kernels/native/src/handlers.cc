// The entry points that XLA calls. Each checks the shapes that it is given, so the kernels need not.
//
// An operand with no items stands for one that is absent. An empty product is left to the portable form.

#include <stdexcept>
#include <string>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "attention.h"
#include "channelwise.h"
#include "product.h"
#include "recurrence.h"
#include "winograd.h"

namespace onnx2jax {
namespace {

namespace ffi = xla::ffi;
using Any = ffi::AnyBuffer;
using Tensor = ffi::Buffer<ffi::F32>;
using Numbers = ffi::Span<const Index>;
using Shape = std::vector<Index>;

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

template <class Buffer>
Shape shape_of(const Buffer& x) {
  return Shape(x.dimensions().begin(), x.dimensions().end());
}

template <class Buffer>
Shape shape_of(const Buffer& x, std::size_t rank) {
  require(x.dimensions().size() == rank && x.element_count(), "an operand is empty, or of the wrong rank");
  return shape_of(x);
}

template <class Buffer>
float* words(const Buffer& x) {
  return static_cast<float*>(x.untyped_data());
}

const float* optional(const Tensor& x, const Shape& shape) {
  require(!x.element_count() || shape_of(x) == shape, "an optional operand has the wrong shape");
  return x.element_count() ? x.typed_data() : nullptr;
}

// XLA's large buffers are mapped anew for each call. In huge pages, that takes a few faults instead of
// thousands.
template <class Buffer>
float* to_be_written(const Buffer& y) {
#if defined(MADV_HUGEPAGE)
  constexpr std::uintptr_t kPage = 4096, kLarge = 4 << 20;
  auto start = reinterpret_cast<std::uintptr_t>(y.untyped_data());
  if (y.size_bytes() >= kLarge)
    madvise(reinterpret_cast<void*>(start / kPage * kPage), y.size_bytes(), MADV_HUGEPAGE);
#endif
  return words(y);
}

// The operands and attributes that say what follows a sum.
struct Finish {
  Tensor bias, residual;
  Index curve;
  float alpha, beta;

  Output into(const Any& y) const {
    const Shape shape = shape_of(y);
    const bool is_plain = !bias.element_count() && !residual.element_count() && curve == kNone;
    require(y.element_type() == ffi::F32 || (y.element_type() == ffi::S32 && is_plain),
            "the result has the wrong type");
    require(0 <= curve && curve < kCurves, "there is no such activation");
    return {to_be_written(y),
            shape.back(),
            optional(bias, {shape.back()}),
            optional(residual, shape),
            Curve(curve),
            alpha,
            beta};
  }
};

Weights weights_of(const Any& b, Index layout, Index batches, Index depth, Index columns) {
  const Index terms = 4 / ffi::ByteWidth(b.element_type());
  const Shape shapes[] = {{batches, depth, columns},
                          {batches, columns, depth},
                          {batches, ceil_div(columns, kPanel), depth, kPanel, terms},
                          {1, ceil_div(depth, kPanel), columns, kPanel, 1}};
  require(0 <= layout && layout <= kTurnedPanels && (terms == 1 || layout == kInPanels) &&
              (batches == 1 || layout != kTurnedPanels),
          "there is no such layout");
  require(shape_of(b) == shapes[layout], "the weights do not fit the input and the result");
  return {words(b), Layout(layout), depth, columns};
}

Index in_words(const Any& x, Index items) {
  const Index bytes = items * ffi::ByteWidth(x.element_type());
  require(bytes % 4 == 0, "the terms of a sum do not fill whole words");
  return bytes / 4;
}

// Only float32 needs no more than the library's own instructions.
template <class Left>
void multiply_typed(ffi::ThreadPool& pool, const Any& a, const Any& b, const Any& y, const Left& left,
                    const Weights& right, const Output& output, Index batches, bool by_groups) {
  auto are = [&](auto... types) {
    return std::tuple(a.element_type(), b.element_type(), y.element_type()) == std::tuple(types...);
  };
  if (are(ffi::F32, ffi::F32, ffi::F32)) return multiply_all(pool, left, right, output, batches, by_groups);
#if defined(__AVX512F__)
  if (are(ffi::BF16, ffi::BF16, ffi::F32) && __builtin_cpu_supports("avx512bf16"))
    return multiply_all<Bfloat16>(pool, left, right, output, batches, by_groups);
  if (are(ffi::U8, ffi::S8, ffi::S32) && __builtin_cpu_supports("avx512vnni"))
    return multiply_all<Bytes>(pool, left, right, output, batches, by_groups);
#endif
  require(false, "this processor has no product for these types");
}

// `numbers` holds the kernel, the strides, the dilations and the pads in front, three of each.
Window window_of(const Shape& x, const Shape& y, Numbers numbers) {
  require(numbers.size() == 12 && x[0] == y[0], "the window or the batch does not fit");
  for (int i = 0; i < 12; ++i)
    require((i < 9 ? 1 : -INT32_MAX) <= numbers[i] && numbers[i] <= INT32_MAX, "the window is out of range");
  auto three = [](const auto& from, int at) { return Sizes{from[at], from[at + 1], from[at + 2]}; };
  return {three(x, 1),       three(y, 1),       three(numbers, 0),
          three(numbers, 3), three(numbers, 6), three(numbers, 9)};
}

// `[batch, rows, depth]` or its transposition, times a batch of weights.
void product(ffi::ThreadPool pool, Any a, Any b, Finish finish, Any y, bool transposed, Index layout) {
  const Shape left = shape_of(a, 3), result = shape_of(y, 3);
  const Index rows = left[1 + transposed], depth = in_words(a, left[2 - transposed]);
  require(left[0] == result[0] && rows == result[1], "the result does not have the input's rows");
  require(!transposed || a.element_type() == ffi::F32, "only float32 can be read transposed");
  const Matrices matrices = {words(a), rows, depth, transposed ? 1 : depth, transposed ? rows : 1};
  multiply_typed(pool, a, b, y, matrices, weights_of(b, layout, left[0], depth, result[2]), finish.into(y),
                 left[0], false);
}

// `[batch, three spatial axes, channels]`, with a matrix of `[taps * channels, features]` for each group.
void convolution(ffi::ThreadPool pool, Any x, Any w, Finish finish, Any y, Numbers numbers, Index layout) {
  const Shape input = shape_of(x, 5), result = shape_of(y, 5);
  const Window window = window_of(input, result, numbers);
  require(layout != kTurnedPanels, "there is no such layout");
  const Index groups = w.element_count() ? w.dimensions()[0] : 0;
  require(groups && input[4] % groups == 0 && result[4] % groups == 0,
          "the groups do not divide the channels");
  const Index channels = in_words(x, input[4] / groups) * groups;
  const Weights filters =
      weights_of(w, layout, groups, volume(window.kernel) * channels / groups, result[4] / groups);
  const Output output = finish.into(y);
  const bool is_float32 =
      x.element_type() == ffi::F32 && w.element_type() == ffi::F32 && y.element_type() == ffi::F32;
  if (is_float32 && groups == 1 && Winograd::pays(input[0], channels, window, filters))
    return Winograd(words(x), input[0], channels, window, filters, output).run(pool);
  multiply_typed(pool, x, w, y, Patches(words(x), input[0], channels, groups, window, 0, true), filters,
                 output, groups, true);
}

// From a padded input and the gradient of the result, that of the `[taps * channels, features]` filters.
void filter_gradient(ffi::ThreadPool pool, Tensor x, Tensor slopes, ffi::Result<Tensor> y, Numbers numbers) {
  const Shape input = shape_of(x, 5), result = shape_of(slopes, 5);
  const Window window = window_of(input, result, numbers);
  require(window.stays_inside(), "the window leaves the input");
  const TransposedPatches patches(words(x), input[0], input[4], window);
  require(shape_of(*y) == Shape{patches.rows, result[4]}, "the result does not have the filters' shape");
  const Weights right = {words(slopes), kByRows, patches.segments * patches.depth, result[4]};
  multiply_all(pool, patches, right, {to_be_written(*y), result[4]});
}

// With no filters, it takes the maximum of each window.
void channelwise(ffi::ThreadPool pool, Tensor x, Tensor w, Finish finish, Any y, Numbers numbers) {
  const Shape input = shape_of(x, 5), result = shape_of(y, 5);
  const Window window = window_of(input, result, numbers);
  require(input[4] == result[4] && y.element_type() == ffi::F32,
          "the result does not have the input's channels");
  require(volume(window.kernel) <= kMostTaps, "the window is too large");
  const float* filters = optional(w, {volume(window.kernel), input[4]});
  const float start = filters ? 0 : -kInfinity;
  const Patches patches(words(x), input[0], input[4], 1, window, start, false);
  auto add = [](Floats sum, Floats item, Floats weight) { return sum + item * weight; };
  auto maximum = [](Floats most, Floats item, Floats) { return item != item ? item : at_least(most, item); };
  if (filters) return slide(pool, patches, filters, start, finish.into(y), add);
  slide(pool, patches, filters, start, finish.into(y), maximum);
}

void blockwise(ffi::ThreadPool pool, Tensor a, ffi::Buffer<ffi::U8> codes, Tensor scales, Tensor zeros,
               ffi::Result<Tensor> y, Index bits) {
  const Shape left = shape_of(a, 2), packed = shape_of(codes, 3), by_block = {packed[0], packed[2]};
  require(bits == 2 || bits == 4 || bits == 8, "weights have 2, 4 or 8 bits");
  const Index block = packed[1] * 8 / bits, depth = packed[0] * block;
  require(shape_of(scales) == by_block && shape_of(zeros) == by_block,
          "the scales or zeros do not fit the blocks");
  require(left[1] == depth && shape_of(*y) == Shape{left[0], packed[2]},
          "the weights do not fit the input and the result");
  const BlockWeights weights = {codes.typed_data(), words(scales), words(zeros), bits, block, depth,
                                packed[2]};
  multiply_all(pool, Matrices{words(a), left[0], depth, depth, 1}, weights, {to_be_written(*y), packed[2]});
}

void normalisation(ffi::ThreadPool pool, Tensor x, Tensor scale, Tensor bias, ffi::Result<Tensor> y,
                   float epsilon) {
  const Index rows = shape_of(x, 2)[0], size = x.dimensions()[1];
  require(shape_of(*y) == shape_of(x) && shape_of(scale) == Shape{size},
          "the scale or the result does not fit the input");
  const float *offsets = optional(bias, {size}), *from = words(x);
  float* to = to_be_written(*y);
  Team(pool, 12 * rows * ceil_div(size, kLanes)).split(rows, 1, [&](Index first, Index count) {
    for (Index row = first; row < first + count; ++row)
      normalise_row(from + row * size, size, words(scale), offsets, epsilon, to + row * size);
  });
}

PerScore per_score(const Tensor& x, const Shape& scores) {
  if (!x.element_count()) return {};
  const Shape own = shape_of(x, 4);
  Index steps[4] = {0, 0, 0, 1};
  for (Index axis = 3, items = 1; axis >= 0; items *= own[axis--]) {
    require(own[axis] == scores[axis] || (own[axis] == 1 && axis < 3),
            "a bias or a mask does not fit the scores");
    steps[axis] = own[axis] == 1 ? 0 : items;
  }
  return {words(x), steps[0], steps[1], steps[2]};
}

void attention(ffi::ThreadPool pool, Tensor query, Tensor key, Tensor value, Tensor bias, Tensor mask,
               ffi::Result<Tensor> y, float scale, Index zero_rows) {
  const Shape q = shape_of(query, 4), k = shape_of(key, 4), v = shape_of(value, 4),
              scores = {q[0], q[2], q[1], k[1]};
  require(k == Shape{q[0], v[1], v[2], q[3]} && v[0] == q[0] && q[2] % k[2] == 0,
          "the keys or values do not fit the queries");
  require(shape_of(*y) == Shape{q[0], q[1], q[2], v[3]}, "the result does not fit the queries and values");
  require(std::max(q[3], v[3]) <= kLargestHead && 0 <= zero_rows && zero_rows <= kUndefinedRows,
          "a setting is out of range");
  auto heads = [](float* data, const Shape& shape) { return Heads{data, shape[1], shape[2], shape[3]}; };
  Attention{heads(words(query), q),
            heads(words(key), k),
            heads(words(value), v),
            heads(to_be_written(*y), shape_of(*y)),
            per_score(bias, scores),
            per_score(mask, scores),
            scale,
            ZeroRows(zero_rows)}
      .run(pool, q[0]);
}

// The result has the output of each frame, and then the last state, in the two parts that it came in.
void recurrence(ffi::ThreadPool pool, Tensor x, Any r, Tensor bias, Tensor active, Tensor state,
                ffi::Result<Tensor> y, Index kind, bool reversed, Index layout) {
  const auto [frames, batch, columns] = std::tuple(shape_of(x, 3)[0], x.dimensions()[1], x.dimensions()[2]);
  const Index units = shape_of(state, 3)[2], parts = kind == kLstm ? 2 : 1;
  require(0 <= kind && kind <= kGruResetAfter && units <= kMostUnits && r.element_type() == ffi::F32,
          "there is no such cell");
  require(columns == (2 + parts) * units && shape_of(state) == Shape{parts, batch, units} &&
              shape_of(*y) == Shape{frames + parts, batch, units},
          "the state or the result does not fit the frames");
  float* hidden = words(*y) + frames * batch * units;
  std::copy_n(words(state), state.element_count(), hidden);
  Recurrence{CellKind(kind),
             frames,
             batch,
             units,
             reversed,
             words(x),
             weights_of(r, layout, 1, units, columns),
             optional(bias, {columns}),
             optional(active, {frames, batch}),
             words(*y),
             hidden,
             hidden + batch * units}
      .run(pool);
}

// No exception may cross into XLA.
template <auto kKernel>
constexpr auto guarded = [](auto... arguments) {
  try {
    kKernel(arguments...);
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(std::string("onnx2jax's native kernel: ") + error.what());
  }
};

template <auto kKernel, class Operand, class... Attributes>
void finished(ffi::ThreadPool pool, Operand a, Operand b, Tensor bias, Tensor residual, ffi::Result<Any> y,
              Index curve, float alpha, float beta, Attributes... attributes) {
  kKernel(pool, a, b, {bias, residual, curve, alpha, beta}, *y, attributes...);
}

template <class First, class... Rest, class Binding>
auto taking(Binding&& binding) {
  if constexpr (sizeof...(Rest))
    return taking<Rest...>(std::move(binding).template Arg<First>());
  else
    return std::move(binding).template Arg<First>();
}

template <class Result, class... Operands>
auto signature() {
  return taking<Operands...>(ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()).template Ret<Result>();
}

template <class Operand>
auto with_finish() {
  return signature<Any, Operand, Operand, Tensor, Tensor>()
      .template Attr<Index>("curve")
      .template Attr<float>("alpha")
      .template Attr<float>("beta");
}

}  // namespace

#pragma GCC visibility push(default)

#define ENTRY(name, kernel, ...) \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(onnx2jax_##name, (guarded<kernel>), (__VA_ARGS__))

ENTRY(product, (finished<product, Any, bool, Index>),
      with_finish<Any>().Attr<bool>("transposed").Attr<Index>("layout"));
ENTRY(convolution, (finished<convolution, Any, Numbers, Index>),
      with_finish<Any>().Attr<Numbers>("window").Attr<Index>("layout"));
ENTRY(channelwise, (finished<channelwise, Tensor, Numbers>), with_finish<Tensor>().Attr<Numbers>("window"));
ENTRY(filter_gradient, filter_gradient, signature<Tensor, Tensor, Tensor>().Attr<Numbers>("window"));
ENTRY(blockwise, blockwise,
      signature<Tensor, Tensor, ffi::Buffer<ffi::U8>, Tensor, Tensor>().Attr<Index>("bits"));
ENTRY(normalisation, normalisation, signature<Tensor, Tensor, Tensor, Tensor>().Attr<float>("epsilon"));
ENTRY(attention, attention,
      signature<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>().Attr<float>("scale").Attr<Index>(
          "zero_rows"));
ENTRY(recurrence, recurrence,
      signature<Tensor, Tensor, Any, Tensor, Tensor, Tensor>()
          .Attr<Index>("kind")
          .Attr<bool>("reversed")
          .Attr<Index>("layout"));

// Bit 0 says that this processor can run the library, and the next two that it can multiply bfloat16 and
// bytes. This function alone must run on any processor.
#if defined(__x86_64__)
extern "C" __attribute__((target("arch=x86-64"))) int onnx2jax_abilities() {
  if (kLanes == 8) return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (!__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512bw"))
    return 0;
  return 1 | (__builtin_cpu_supports("avx512bf16") ? 2 : 0) | (__builtin_cpu_supports("avx512vnni") ? 4 : 0);
}
#else
extern "C" int onnx2jax_abilities() { return 1; }
#endif

#pragma GCC visibility pop

}  // namespace onnx2jax
