// Every safetensors header either throws CheckpointError or has all its tensors within the data.
#include "engine/checkpoint/format/safetensors.h"
#include "tests/fuzz/target.h"

// `input` is the JSON header of a file with 64 bytes of data.
void fuzz_one_input(std::string_view input) {
  using namespace shardline;
  using checkpoint::SafetensorsHeader;
  constexpr Bytes kDataSize(64);
  const std::uint64_t length = input.size();
  const std::string prefix(reinterpret_cast<const char*>(&length), sizeof length);
  for (const std::string& bytes : {std::string(input), prefix + std::string(input)}) {
    SafetensorsHeader header;
    try {
      header = SafetensorsHeader::parse(bytes, kDataSize);
    } catch (const CheckpointError&) {
      continue;
    }
    for (const checkpoint::TensorInfo& tensor : header.tensors) {
      SHARDLINE_CHECK(tensor.offset >= Bytes() && tensor.offset + tensor.size() <= kDataSize);
    }
    SHARDLINE_CHECK(SafetensorsHeader::parse(header.serialize(), kDataSize).tensors.size() ==
                    header.tensors.size());
  }
}
