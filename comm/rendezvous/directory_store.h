#pragma once

#include <filesystem>
#include <string>

#include "comm/rendezvous/store.h"

namespace shardline::comm {

// A store in a directory that all ranks can access and that no other running job uses. Stale files
// from earlier runs, even killed ones, are ignored: the constructor blocks until the running ranks
// have agreed on a new session subdirectory.
//
// Rank 0's destructor removes that subdirectory, so it must not run before all ranks have finished
// reading.
class DirectoryStore final : public Store {
 public:
  DirectoryStore(std::filesystem::path directory, int rank, int world_size, Timeout timeout);
  DirectoryStore(const DirectoryStore&) = delete;
  DirectoryStore& operator=(const DirectoryStore&) = delete;
  ~DirectoryStore() override;

  void set(const std::string& key, const std::string& value) override;
  std::string get(const std::string& key, Timeout timeout) override;

 private:
  void accept_peers(int world_size, Timeout timeout);
  void join_rendezvous(Timeout timeout);

  std::filesystem::path directory_;
  std::filesystem::path session_directory_;
  int rank_;
};

}  // namespace shardline::comm
