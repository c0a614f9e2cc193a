#pragma once

#include <cstdint>
#include <string_view>

#include "base/error.h"

// Defined by each fuzzer. libFuzzer reports an uncaught exception as a failure.
void fuzz_one_input(std::string_view input);

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer calls it.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  fuzz_one_input({reinterpret_cast<const char*>(data), size});
  return 0;
}
