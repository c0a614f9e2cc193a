#include "comm/rendezvous/directory_store.h"

#include <cerrno>
#include <fstream>
#include <iterator>
#include <optional>
#include <random>
#include <thread>

#include "base/error.h"

namespace shardline::comm {
namespace {

namespace fs = std::filesystem;

std::string generate_token() {
  std::random_device random_device;
  return fmt::format("{:08x}{:08x}", random_device(), random_device());
}

std::optional<std::string> read_file(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) return std::nullopt;
  return std::string(std::istreambuf_iterator<char>(file), {});
}

// A concurrent reader never sees a partially written file.
void write_file_atomically(const fs::path& path, const std::string& contents) {
  const fs::path temporary_path = path.string() + ".partial";
  std::ofstream file(temporary_path, std::ios::binary);
  file << contents;
  file.close();
  if (!file || std::rename(temporary_path.c_str(), path.c_str()) != 0) {
    throw IoError("Cannot write '{}': {}. The rendezvous directory must be writable.",
                  path.string(), format_errno(errno));
  }
}

template <class Condition>
void poll_until(const Condition& condition, Timeout timeout, std::string_view description,
                const fs::path& directory) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) {
      throw CommError(
          "Rendezvous timed out after {} s waiting for {} in '{}'. Start every rank with the same "
          "directory.",
          std::chrono::duration<double>(timeout).count(), description, directory.string());
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

}  // namespace

// The handshake: each nonzero rank writes a random token to hello-RANK. Rank 0 copies the contents
// of that file to welcome-RANK, followed by the name of the session directory. The rank then
// creates rank-RANK in that directory. Stale files cannot complete the handshake: only a running
// rank 0 can echo a new token, and only a running rank can write to the new session directory.
DirectoryStore::DirectoryStore(fs::path directory, int rank, int world_size, Timeout timeout)
    : directory_(std::move(directory)), rank_(rank) {
  std::error_code ignored_error;  // The first write reports the failure.
  fs::create_directories(directory_, ignored_error);
  rank == 0 ? accept_peers(world_size, timeout) : join_rendezvous(timeout);
}

DirectoryStore::~DirectoryStore() {
  std::error_code ignored_error;
  if (rank_ == 0) fs::remove_all(session_directory_, ignored_error);
}

void DirectoryStore::accept_peers(int world_size, Timeout timeout) {
  const std::string session_name = generate_token();
  session_directory_ = directory_ / session_name;
  std::error_code ignored_error;  // The first write reports the failure.
  fs::create_directory(session_directory_, ignored_error);
  set("rank-0", "");

  for (int rank = 1; rank < world_size; ++rank) {
    const fs::path request_path = directory_ / fmt::format("hello-{}", rank);
    const fs::path response_path = directory_ / fmt::format("welcome-{}", rank);
    const auto poll_peer_joined = [&] {
      if (const auto token = read_file(request_path)) {
        write_file_atomically(response_path, *token + session_name);
      }
      return fs::exists(session_directory_ / fmt::format("rank-{}", rank));
    };
    poll_until(poll_peer_joined, timeout, fmt::format("rank {}", rank), directory_);
    fs::remove(request_path);
    fs::remove(response_path);
  }
}

void DirectoryStore::join_rendezvous(Timeout timeout) {
  const std::string token = generate_token();
  write_file_atomically(directory_ / fmt::format("hello-{}", rank_), token);
  std::string response;
  const auto poll_response = [&] {
    response = read_file(directory_ / fmt::format("welcome-{}", rank_)).value_or("");
    return response.starts_with(token);
  };
  poll_until(poll_response, timeout, "rank 0", directory_);
  session_directory_ = directory_ / response.substr(token.size());
  set(fmt::format("rank-{}", rank_), "");
}

void DirectoryStore::set(const std::string& key, const std::string& value) {
  write_file_atomically(session_directory_ / key, value);
}

std::string DirectoryStore::get(const std::string& key, Timeout timeout) {
  std::optional<std::string> value;
  poll_until([&] { return (value = read_file(session_directory_ / key)).has_value(); }, timeout,
             key, session_directory_);
  return value.value_or("");
}

}  // namespace shardline::comm
