#pragma once

#include <span>

#include "engine/offload/pipeline.h"

// Converts between a buffer's stored encoding and fp32. `addresses` are in host memory, at the
// start of a block. BufferKind::kMaster means the full fp32 master, so it accesses the weight
// buffer too.
namespace shardline::optim {

void decode_buffer(const plan::Bucket& bucket, plan::BufferKind kind,
                   const offload::BufferAddresses& addresses, std::span<float> output);
void encode_buffer(const plan::Bucket& bucket, plan::BufferKind kind, std::span<const float> input,
                   const offload::BufferAddresses& addresses);

}  // namespace shardline::optim
