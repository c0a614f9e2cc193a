// Makes a test program use the simulated GPUs and the NCCL double, and fail on a violation.
#include <dlfcn.h>

#include <mutex>

#include "tests/cpp/simulator/simulator.h"
#include "tests/cpp/support/devices.h"

namespace shardline::simulator {
namespace {

std::mutex violations_mutex;
std::vector<std::string>* expected_violations = nullptr;

}  // namespace

void report_violation(const std::string& message) {
  const std::lock_guard lock(violations_mutex);
  if (expected_violations != nullptr) return expected_violations->push_back(message);
  ADD_FAILURE() << "Simulated GPU: " << message;
}

std::vector<std::string> collect_violations(const std::function<void()>& body) {
  const auto set_violation_sink = [](std::vector<std::string>* sink) {
    const std::lock_guard lock(violations_mutex);
    expected_violations = sink;
  };
  std::vector<std::string> violations;
  set_violation_sink(&violations);
  EXPECT_NO_THROW(body());
  set_violation_sink(nullptr);
  return violations;
}

}  // namespace shardline::simulator

namespace shardline::tests {

const char* const kGpuName = "simulated";

namespace {

class SimulatorListener final : public testing::EmptyTestEventListener {
  // Preloads the library as torch preloads its bundled NCCL. The engine must then find it by name.
  void OnTestProgramStart(const testing::UnitTest& /*program*/) override {
    ASSERT_NE(dlopen(SHARDLINE_NCCL_DOUBLE, RTLD_NOW | RTLD_LOCAL), nullptr) << dlerror();
  }

  // --gtest_random_seed selects different delays.
  void OnTestStart(const testing::TestInfo& /*test*/) override {
    simulator::set_seed(1 + 1000 * GTEST_FLAG_GET(random_seed));
  }
};

const bool kInstalled =
    (testing::UnitTest::GetInstance()->listeners().Append(new SimulatorListener), true);

}  // namespace
}  // namespace shardline::tests
