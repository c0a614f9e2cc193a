#pragma once

#include <memory>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "accelerator/accelerator.h"
#include "ops/kernels.h"

namespace shardline::tests {

struct Device {
  std::shared_ptr<accelerator::Accelerator> accelerator;
  std::shared_ptr<ops::Kernels> kernels;
};

// Returns "cpu" and kGpuName, which is "cuda" or "simulated" depending on the linked CUDA runtime.
std::vector<std::string> get_device_names();
extern const char* const kGpuName;

// Throws Error, with the reason, if the device is not available on this machine.
Device make_device(const std::string& name, int device_index = 0);

// A test that runs on every device, and is skipped if the device is not available. Instantiate it
// with SHARDLINE_INSTANTIATE_DEVICE_TESTS.
class DeviceTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;

  accelerator::Accelerator& get_accelerator() const { return *device_.accelerator; }
  ops::Kernels& get_kernels() const { return *device_.kernels; }

  // Both block until the copy is complete. Before download(), synchronize the stream that wrote
  // `buffer`.
  template <class T>
  accelerator::Buffer upload(const std::vector<T>& values) const {
    return upload_bytes(std::as_bytes(std::span(values)));
  }
  template <class T>
  std::vector<T> download(const accelerator::Buffer& buffer) const {
    std::vector<T> values(buffer.as<T>().size());
    download_bytes(buffer, std::as_writable_bytes(std::span(values)));
    return values;
  }

 private:
  accelerator::Buffer upload_bytes(ConstByteSpan bytes) const;
  void download_bytes(const accelerator::Buffer& buffer, ByteSpan bytes) const;

  Device device_;
};

}  // namespace shardline::tests

#define SHARDLINE_INSTANTIATE_DEVICE_TESTS(Suite)                                                \
  INSTANTIATE_TEST_SUITE_P(On, Suite, testing::ValuesIn(::shardline::tests::get_device_names()), \
                           [](const auto& test) { return test.param; })
