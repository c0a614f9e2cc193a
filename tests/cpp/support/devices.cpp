#include "tests/cpp/support/devices.h"

#include <algorithm>

#include "accelerator/cpu/accelerator.h"
#include "accelerator/cuda/accelerator.h"
#include "base/error.h"
#include "ops/cpu/kernels.h"
#include "ops/cuda/kernels.h"

namespace shardline::tests {

std::vector<std::string> get_device_names() {
  return {"cpu", kGpuName};
}

Device make_device(const std::string& name, int device_index) {
  if (name != "cpu") {
    return {accelerator::cuda::create_accelerator(device_index), ops::cuda::create_kernels()};
  }
  static const ops::cpu::ThreadPool thread_pool(2);
  return {accelerator::cpu::create_accelerator(), ops::cpu::create_kernels(thread_pool)};
}

void DeviceTest::SetUp() {
  try {
    device_ = make_device(GetParam());
  } catch (const Error& error) {
    GTEST_SKIP() << error.what();
  }
}

accelerator::Buffer DeviceTest::upload_bytes(ConstByteSpan bytes) const {
  const Bytes size(std::ssize(bytes));
  const accelerator::Buffer pinned = get_accelerator().allocate_pinned(size, kDiskAlignment);
  std::ranges::copy(bytes, pinned.get_bytes().begin());
  accelerator::Buffer buffer = get_accelerator().allocate(size);
  get_accelerator().get_current_stream().copy(pinned.get_bytes(), buffer.get_bytes());
  get_accelerator().get_current_stream().synchronize();
  return buffer;
}

void DeviceTest::download_bytes(const accelerator::Buffer& buffer, ByteSpan bytes) const {
  const accelerator::Buffer pinned =
      get_accelerator().allocate_pinned(buffer.size(), kDiskAlignment);
  get_accelerator().get_current_stream().copy(buffer.get_bytes(), pinned.get_bytes());
  get_accelerator().get_current_stream().synchronize();
  std::ranges::copy(pinned.get_bytes().first(bytes.size()), bytes.begin());
}

}  // namespace shardline::tests
