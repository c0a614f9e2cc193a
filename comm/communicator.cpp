#include "comm/communicator.h"

#include <algorithm>
#include <cstdlib>
#include <set>

#include "accelerator/cpu/stream.h"
#include "base/hash.h"
#include "comm/nccl/group.h"
#include "comm/staged_group.h"

namespace shardline::comm {
namespace {

// NCCL rejects two ranks for which this value is equal. It treats processes with different
// NCCL_HOSTID values as different hosts, so those may share a GPU.
std::uint64_t hash_gpu_identity(const accelerator::cuda::Accelerator& gpu) {
  const char* host_id = std::getenv("NCCL_HOSTID");
  return compute_hash(gpu.get_uuid() + (host_id != nullptr ? host_id : ""));
}

}  // namespace

std::vector<std::uint8_t> Communicator::all_reduce_max(std::string label,
                                                       std::vector<std::uint8_t> values) const {
  std::vector<std::uint8_t> gathered(values.size() * get_world_size());
  std::ranges::copy(values, gathered.begin() + std::ssize(values) * get_rank());
  all_gather_bytes(std::move(label), std::as_writable_bytes(std::span(gathered)));
  for (std::size_t i = 0; i < gathered.size(); ++i) {
    values[i % values.size()] = std::max(values[i % values.size()], gathered[i]);
  }
  return values;
}

void Communicator::verify_collective_order(const std::string& label) const {
  if (has_separate_device_backend) all_gather_bytes(label, {});
}

void Communicator::order_collectives_before(accelerator::Stream& caller_stream) const {
  if (has_separate_device_backend) caller_stream.wait_event(device.stream->record_event());
}

Communicator Communicator::get_background_communicator() const {
  const GroupStream background = {host.group->get_background_group(),
                                  accelerator::cpu::create_inline_stream()};
  return {background, background, "gloo"};
}

void Communicator::synchronize_noexcept() const noexcept {
  device.stream->synchronize_noexcept();
  host.stream->synchronize_noexcept();
}

void Communicator::all_gather_bytes(std::string label, ByteSpan buffer) const {
  host.group->all_gather(*host.stream, std::move(label), buffer);
  host.stream->synchronize();
}

Communicator create_communicator(std::shared_ptr<ProcessGroup> group,
                                 const std::shared_ptr<accelerator::Accelerator>& accelerator,
                                 Timeout timeout) {
  const GroupStream host = {std::move(group),
                            accelerator::cpu::create_thread_stream("collectives")};
  Communicator communicator = {host, host, "gloo"};
  const auto gpu = std::dynamic_pointer_cast<accelerator::cuda::Accelerator>(accelerator);
  const std::vector<std::uint64_t> gpu_identities =
      communicator.all_gather(fmt::format("starting an engine on {}", accelerator->get_name()),
                              gpu ? hash_gpu_identity(*gpu) : 0);
  if (!gpu) return communicator;

  const bool uses_nccl =
      gpu_identities.size() > 1 &&
      std::set(gpu_identities.begin(), gpu_identities.end()).size() == gpu_identities.size();
  communicator.device = {
      uses_nccl ? nccl::create_process_group(host, gpu, timeout) : create_staged_group(host, gpu),
      gpu->create_stream("collectives")};
  if (uses_nccl) communicator.backend = "nccl";
  communicator.has_separate_device_backend = uses_nccl;
  return communicator;
}

}  // namespace shardline::comm
