#pragma once

#include <string_view>

#include "base/error.h"
#include "engine/config/parsed_config.h"
#include "tests/cpp/support/errors.h"

namespace shardline::config {

// Expects parse() to throw a ConfigError whose message contains all of `fragments`.
template <class... Fragments>
void expect_config_error(std::string_view yaml, const Fragments&... fragments) {
  EXPECT_THAT([&] { parse(yaml, "a.yaml"); }, tests::throws_with_message<ConfigError>(fragments...))
      << yaml.substr(0, 200);
}

}  // namespace shardline::config
