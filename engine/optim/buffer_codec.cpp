#include "engine/optim/buffer_codec.h"

#include "ops/cpu/simd.h"

namespace shardline::optim {

using plan::BufferKind;

void decode_buffer(const plan::Bucket& bucket, BufferKind kind,
                   const offload::BufferAddresses& addresses, std::span<float> output) {
  const Elements numel = std::ssize(output);
  const plan::StateSlot* slot = bucket.find_state_slot(kind);
  if (kind == BufferKind::kMaster) {
    ops::cpu::read_master({addresses[BufferKind::kWeight], numel, bucket.dtype}, addresses[kind],
                          output);
  } else if (kind == BufferKind::kWeight || kind == BufferKind::kGradient) {
    ops::cpu::convert_tensor({addresses[kind], numel, bucket.dtype}, view_of(output));
  } else if (slot != nullptr && slot->is_quantized) {
    ops::cpu::dequantize_moments(
        slot->encoding, reinterpret_cast<const ops::MomentBlock*>(addresses[kind]), output);
  } else {
    ops::cpu::convert_tensor({addresses[kind], numel, DType::kFloat32}, view_of(output));
  }
}

void encode_buffer(const plan::Bucket& bucket, BufferKind kind, std::span<const float> input,
                   const offload::BufferAddresses& addresses) {
  const Elements numel = std::ssize(input);
  const plan::StateSlot* slot = bucket.find_state_slot(kind);
  if (kind == BufferKind::kMaster) {
    ops::cpu::write_master(input, {addresses[BufferKind::kWeight], numel, bucket.dtype},
                           addresses[kind]);
  } else if (kind == BufferKind::kWeight) {
    ops::cpu::convert_tensor(const_view_of(input), {addresses[kind], numel, bucket.dtype});
  } else if (slot != nullptr && slot->is_quantized) {
    ops::cpu::quantize_moments(slot->encoding, input,
                               reinterpret_cast<ops::MomentBlock*>(addresses[kind]));
  } else {
    ops::cpu::convert_tensor(const_view_of(input), {addresses[kind], numel, DType::kFloat32});
  }
}

}  // namespace shardline::optim
