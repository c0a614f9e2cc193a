// Conversions between the stored encodings of Adam's state and fp32.
#include <algorithm>

#include "ops/cpu/denormals.h"
#include "ops/cpu/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/state.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/state-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardline::ops::cpu::HWY_NAMESPACE {

void read_master(ConstTensorView weight, const std::byte* master, std::span<float> output) {
  dispatch_dtype(weight.dtype, [&]<class Format>(Format) HWY_ATTR {
    using State = typename MasterCodec<Format>::Element;
    const auto* state =
        MasterCodec<Format>::kHasBuffer ? reinterpret_cast<const State*>(master) : nullptr;
    for (Elements offset = 0; offset < weight.numel; offset += kBlockNumel) {
      const Elements numel = std::min(kBlockNumel, weight.numel - offset);
      PaddedBlockView weight_block(weight.as<typename Format::Element>(), offset, numel);
      PaddedBlockView master_block(state, offset, numel);
      PaddedBlockView values(output.data(), offset, numel);
      for (Elements i = 0; i < kBlockNumel; i += kLaneCount) {
        Float32::store(MasterCodec<Format>::load(weight_block.data() + i, master_block.data() + i),
                       values.data() + i);
      }
    }
  });
}

void write_master(std::span<const float> input, TensorView weight, std::byte* master) {
  dispatch_dtype(weight.dtype, [&]<class Format>(Format) HWY_ATTR {
    using State = typename MasterCodec<Format>::Element;
    auto* state = MasterCodec<Format>::kHasBuffer ? reinterpret_cast<State*>(master) : nullptr;
    for (Elements offset = 0; offset < weight.numel; offset += kBlockNumel) {
      const Elements numel = std::min(kBlockNumel, weight.numel - offset);
      PaddedBlockView weight_block(weight.as<typename Format::Element>(), offset, numel);
      PaddedBlockView master_block(state, offset, numel);
      PaddedBlockView values(input.data(), offset, numel);
      for (Elements i = 0; i < kBlockNumel; i += kLaneCount) {
        MasterCodec<Format>::store(Float32::load(values.data() + i), weight_block.data() + i,
                                   master_block.data() + i);
      }
    }
  });
}

void dequantize_moments(Moment moment, const MomentBlock* blocks, std::span<float> output) {
  for (Elements offset = 0; offset < std::ssize(output); offset += kBlockNumel, ++blocks) {
    PaddedBlockView values(output.data(), offset,
                           std::min(kBlockNumel, std::ssize(output) - offset));
    moment == Moment::kFirst ? dequantize_block<Moment::kFirst>(*blocks, values.data())
                             : dequantize_block<Moment::kSecond>(*blocks, values.data());
  }
}

void quantize_moments(Moment moment, std::span<const float> input, MomentBlock* blocks) {
  for (Elements offset = 0; offset < std::ssize(input); offset += kBlockNumel, ++blocks) {
    PaddedBuffer<float, kBlockNumel> padded(&input[offset],
                                            std::min(kBlockNumel, std::ssize(input) - offset));
    moment == Moment::kFirst ? quantize_block<Moment::kFirst>(padded.values, 0, *blocks)
                             : quantize_block<Moment::kSecond>(padded.values, 0, *blocks);
  }
}

}  // namespace shardline::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardline::ops::cpu {

HWY_EXPORT(read_master);
HWY_EXPORT(write_master);
HWY_EXPORT(dequantize_moments);
HWY_EXPORT(quantize_moments);

void read_master(ConstTensorView weight, const std::byte* master, std::span<float> output) {
  HWY_DYNAMIC_DISPATCH(read_master)(weight, master, output);
}

void write_master(std::span<const float> input, TensorView weight, std::byte* master) {
  HWY_DYNAMIC_DISPATCH(write_master)(input, weight, master);
}

void dequantize_moments(Moment moment, const MomentBlock* blocks, std::span<float> output) {
  const FlushDenormalsGuard flush_denormals;
  HWY_DYNAMIC_DISPATCH(dequantize_moments)(moment, blocks, output);
}

void quantize_moments(Moment moment, std::span<const float> input, MomentBlock* blocks) {
  const FlushDenormalsGuard flush_denormals;
  HWY_DYNAMIC_DISPATCH(quantize_moments)(moment, input, blocks);
}

}  // namespace shardline::ops::cpu
#endif
