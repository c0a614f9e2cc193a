#pragma once

#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <functional>

#include <gtest/gtest.h>

#include "base/error.h"

namespace shardline::tests {

// Runs `body` in a forked child and returns its wait status: zero unless it was killed by a signal,
// threw an exception or failed an expectation.
inline int run_in_child(const std::function<void()>& body) {
  std::fflush(nullptr);
  const pid_t child_pid = fork();
  SHARDLINE_CHECK(child_pid >= 0);
  if (child_pid == 0) {
    EXPECT_NO_THROW(body());
    std::fflush(nullptr);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  int status = 0;
  SHARDLINE_CHECK(waitpid(child_pid, &status, 0) == child_pid);
  return status;
}

}  // namespace shardline::tests
