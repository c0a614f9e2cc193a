#include "python/bindings/tensors.h"

namespace shardline::python {
namespace {

nb::dlpack::dtype to_dlpack_dtype(DType dtype) {
  using Code = nb::dlpack::dtype_code;
  return {static_cast<std::uint8_t>(dtype == DType::kBFloat16 ? Code::Bfloat : Code::Float),
          static_cast<std::uint8_t>(get_size_in_bytes(8, dtype).value()), 1};
}

}  // namespace

ByteSpan to_byte_span(const Array& array) {
  std::int64_t expected_stride = 1;
  for (std::size_t i = array.ndim(); array.size() > 0 && i-- > 0;) {
    if (array.shape(i) > 1 && array.stride(i) != expected_stride) {
      throw UsageError("The engine supports only contiguous tensors.");
    }
    expected_stride *= static_cast<std::int64_t>(array.shape(i));
  }
  return {static_cast<std::byte*>(array.data()), array.nbytes()};
}

TensorView to_tensor_view(const Array& array) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    if (array.dtype() != to_dlpack_dtype(dtype)) continue;
    return {to_byte_span(array).data(), static_cast<Elements>(array.size()), dtype};
  }
  throw UsageError(
      "The engine supports only fp32, bf16 and fp16 tensors. Do not cast the model after creating "
      "the engine.");
}

std::span<float> to_float_span(const Array& array) {
  const TensorView tensor = to_tensor_view(array);
  SHARDLINE_CHECK(tensor.dtype == DType::kFloat32);
  return {tensor.as<float>(), array.size()};
}

nb::object to_torch(Weight weight, std::span<const std::int64_t> shape,
                    std::optional<int> gpu_index) {
  using Owner = std::shared_ptr<const void>;
  const nb::capsule owner(new Owner(std::move(weight.owner)),
                          [](void* pointer) noexcept { delete static_cast<Owner*>(pointer); });
  const std::vector<std::size_t> extents(shape.begin(), shape.end());
  return nb::ndarray<nb::pytorch>(weight.values.data, extents.size(), extents.data(), owner,
                                  nullptr, to_dlpack_dtype(weight.values.dtype),
                                  gpu_index ? nb::device::cuda::value : nb::device::cpu::value,
                                  gpu_index.value_or(0))
      .cast(nb::rv_policy::reference);
}

}  // namespace shardline::python
