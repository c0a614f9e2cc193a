#pragma once

#include <gmock/gmock.h>

namespace shardline::tests {

// Matches a callable that throws an Exception whose message contains all `substrings`.
template <class Exception, class... Substrings>
auto throws_with_message(const Substrings&... substrings) {
  return testing::ThrowsMessage<Exception>(testing::AllOf(testing::HasSubstr(substrings)...));
}

}  // namespace shardline::tests
