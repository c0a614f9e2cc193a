#include "base/dtype.h"

#include <array>

namespace shardline {

std::string_view to_string(DType dtype) {
  constexpr std::array kNames = {"fp32", "bf16", "fp16"};
  return kNames.at(static_cast<std::size_t>(dtype));
}

}  // namespace shardline
