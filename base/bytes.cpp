#include "base/bytes.h"

#include <array>
#include <cmath>

#include <fmt/format.h>

namespace shardline {

std::string to_string(Bytes size) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
  auto scaled_size = static_cast<double>(size.value());
  std::size_t unit_index = 0;
  for (; scaled_size >= 1024 && unit_index + 1 < kUnits.size(); ++unit_index) scaled_size /= 1024;
  return fmt::format("{:g} {}", std::ceil(scaled_size * 10) / 10, kUnits[unit_index]);
}

}  // namespace shardline
