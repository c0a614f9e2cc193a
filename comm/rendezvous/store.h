#pragma once

#include <chrono>
#include <string>

namespace shardline::comm {

using Timeout = std::chrono::milliseconds;

// A key-value store for the rendezvous of one group. Each key is set once, and the store contains
// no keys of another group.
class Store {
 public:
  virtual ~Store() = default;

  virtual void set(const std::string& key, const std::string& value) = 0;

  // Blocks until `key` is set, and returns its value. Throws if `timeout` expires first.
  virtual std::string get(const std::string& key, Timeout timeout) = 0;
};

}  // namespace shardline::comm
