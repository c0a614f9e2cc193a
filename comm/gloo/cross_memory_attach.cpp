#include "comm/gloo/cross_memory_attach.h"

#include <sys/uio.h>
#include <unistd.h>

#include <random>
#include <sstream>
#include <system_error>

#include <fmt/core.h>

namespace shardline::comm {
namespace {

bool read_process_memory(pid_t pid, std::uintptr_t address, ByteSpan destination) {
  while (!destination.empty()) {
    const iovec local = {destination.data(), destination.size()};
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it is another process's address.
    const iovec remote = {reinterpret_cast<void*>(address), destination.size()};
    const ssize_t bytes_read = process_vm_readv(pid, &local, 1, &remote, 1, 0);
    if (bytes_read <= 0) return false;
    destination = destination.subspan(bytes_read);
    address += bytes_read;
  }
  return true;
}

}  // namespace

CrossMemoryAttach::CrossMemoryAttach(Store& store, int rank, int world_size,
                                     const std::vector<int>& local_peers, Timeout timeout)
    : peer_pids_(world_size) {
  std::random_device random_device;
  token_ = std::make_unique<std::uint64_t>(
      std::uniform_int_distribution<std::uint64_t>(1)(random_device));
  store.set(
      fmt::format("process-{}", rank),
      fmt::format("{} {} {}", getpid(), reinterpret_cast<std::uintptr_t>(token_.get()), *token_));

  std::string readable(world_size, '0');
  for (const int peer : local_peers) {
    std::uintptr_t address = 0;
    std::uint64_t expected_token = 0;
    std::uint64_t actual_token = 0;
    std::istringstream(store.get(fmt::format("process-{}", peer), timeout)) >> peer_pids_[peer] >>
        address >> expected_token;
    read_process_memory(peer_pids_[peer], address,
                        std::as_writable_bytes(std::span(&actual_token, 1)));
    if (actual_token == expected_token) readable[peer] = '1';
  }
  store.set(fmt::format("readable-{}", rank), readable);
  for (const int peer : local_peers) {
    const std::string peer_readable = store.get(fmt::format("readable-{}", peer), timeout);
    if (readable[peer] != '1' || peer_readable.at(rank) != '1') peer_pids_[peer] = 0;
  }
}

void CrossMemoryAttach::read_peer_memory(int peer, std::uintptr_t address,
                                         ByteSpan destination) const {
  if (!read_process_memory(peer_pids_[peer], address, destination)) {
    throw std::system_error(errno, std::generic_category(), "cannot read the peer's memory");
  }
}

}  // namespace shardline::comm
