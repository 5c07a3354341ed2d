// One call from XLA: its operands, attributes and result, each checked as it is read.
#pragma once

#include <stdexcept>
#include <string>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "threads.h"

namespace onnx2jax {

namespace ffi = xla::ffi;
using Shape = std::vector<Index>;

inline void require(bool holds, const char* what = "the shapes do not fit") {
  if (!holds) throw std::invalid_argument(what);
}

struct Tensor {
  ffi::DataType type;
  Shape shape;
  float* data;  // null if it has no items, which stands for an operand that is absent
  Index bytes;

  explicit Tensor(const ffi::AnyBuffer& x)
      : type(x.element_type()),
        shape(x.dimensions().begin(), x.dimensions().end()),
        data(x.size_bytes() ? static_cast<float*>(x.untyped_data()) : nullptr),
        bytes(x.size_bytes()) {}

  Index operator[](int axis) const { return shape[axis]; }
  bool is(const Shape& wanted, ffi::DataType own = ffi::F32) const { return shape == wanted && type == own; }
};

struct Call {
  ffi::ThreadPool& pool;
  ffi::RemainingArgs operands;
  ffi::Dictionary attributes;
  Tensor y;

  Tensor operand(int index) const { return Tensor(given(operands.get<ffi::AnyBuffer>(index))); }

  Tensor operand(int index, std::size_t rank) const {
    Tensor x = operand(index);
    require(x.data && x.shape.size() == rank, "an operand is empty, or of the wrong rank");
    return x;
  }

  const float* optional(int index, const Shape& shape) const {
    Tensor x = operand(index);
    require(!x.data || x.is(shape));
    return x.data;
  }

  template <class Type>
  Type attribute(const char* name) const {
    return given(attributes.get<Type>(name));
  }

  // One of an enumeration, up to `last`.
  template <class Choice>
  Choice choice(const char* name, Choice last) const {
    const Index chosen = attribute<Index>(name);
    require(0 <= chosen && chosen <= last, "an attribute is out of range");
    return Choice(chosen);
  }

 private:
  template <class Type>
  static Type given(ffi::ErrorOr<Type> found) {
    require(found.has_value(), "an operand or an attribute is missing");
    return found.value();
  }
};

// XLA maps its large buffers anew for each call. In huge pages, that takes a few faults and not thousands.
inline void prefer_huge_pages([[maybe_unused]] const Tensor& y) {
#if defined(MADV_HUGEPAGE)
  constexpr std::uintptr_t kHugePage = 2 << 20;
  const auto start = reinterpret_cast<std::uintptr_t>(y.data), first = start / kHugePage * kHugePage;
  if (y.bytes >= Index(kHugePage / 2))
    madvise(reinterpret_cast<void*>(first), round_up(start + y.bytes - first, kHugePage), MADV_HUGEPAGE);
#endif
}

// No exception may cross into XLA.
template <void (*kKernel)(const Call&)>
ffi::Error handle(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::Result<ffi::AnyBuffer> y,
                  ffi::Dictionary attributes) {
  try {
    const Call call = {pool, operands, attributes, Tensor(*y)};
    require(call.y.data, "the result is empty");
    prefer_huge_pages(call.y);
    kKernel(call);
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(std::string("onnx2jax's native kernel: ") + error.what());
  }
}

}  // namespace onnx2jax
