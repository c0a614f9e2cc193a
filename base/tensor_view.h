#pragma once

#include <concepts>
#include <memory>
#include <span>
#include <type_traits>

#include "base/dtype.h"

namespace shardline {

// A flat view of `numel` contiguous elements of `dtype`, in host or device memory. It has no shape.
//
// Ownership: none. The memory at `data` must outlive every use of the view.
// Threads:   a view is a plain value, and does not synchronize access to the memory.
template <class Byte>
struct BasicTensorView {
  Byte* data = nullptr;
  Elements numel = 0;
  DType dtype = DType::kFloat32;

  bool empty() const { return numel == 0; }

  std::span<Byte> get_bytes() const { return make_span(data, get_size_in_bytes(numel, dtype)); }

  // Returns the elements [offset, offset + slice_numel). The bounds are not checked.
  BasicTensorView slice(Elements offset, Elements slice_numel) const {
    return {data + get_size_in_bytes(offset, dtype).value(), slice_numel, dtype};
  }

  // Returns `data` as a pointer to T, which is not checked against `dtype`.
  template <class T>
  auto* as() const {
    return reinterpret_cast<std::conditional_t<std::is_const_v<Byte>, const T, T>*>(data);
  }

  // A mutable view converts implicitly to a read-only view.
  template <std::same_as<const std::byte> ConstByte>
  operator BasicTensorView<ConstByte>() const {
    return {data, numel, dtype};
  }
};

using TensorView = BasicTensorView<std::byte>;
using ConstTensorView = BasicTensorView<const std::byte>;

// A view with shared ownership of its memory: `values` is valid while a copy of `owner` exists.
struct SharedTensor {
  TensorView values;
  std::shared_ptr<const void> owner;
};

// Returns a mutable fp32 view of `values`, without a copy.
inline TensorView view_of(std::span<float> values) {
  return {std::as_writable_bytes(values).data(), std::ssize(values), DType::kFloat32};
}

// Returns a read-only fp32 view of `values`, without a copy.
inline ConstTensorView const_view_of(std::span<const float> values) {
  return {std::as_bytes(values).data(), std::ssize(values), DType::kFloat32};
}

}  // namespace shardline
