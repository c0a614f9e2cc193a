#pragma once

#include <span>

namespace shardline::reducer {

// A committed and a pending copy of a hook's state, so that the changes of a skipped step can be
// rolled back.
class DoubleBufferedState {
 public:
  DoubleBufferedState() = default;
  explicit DoubleBufferedState(std::span<float> storage)
      : committed_(storage.first(storage.size() / 2)), pending_(storage.last(storage.size() / 2)) {}

  bool empty() const { return committed_.empty(); }
  bool has_pending_values() const { return has_pending_values_; }
  std::span<float> get_committed() const { return committed_; }
  std::span<float> get_latest() const { return has_pending_values_ ? pending_ : committed_; }

  // Returns the pending copy, which the caller must overwrite completely. It may alias the last
  // result of get_latest().
  std::span<float> begin_write() {
    has_pending_values_ = true;
    return pending_;
  }

  void commit_or_discard(bool should_commit) {
    if (has_pending_values_ && should_commit) std::swap(committed_, pending_);
    has_pending_values_ = false;
  }

 private:
  std::span<float> committed_;
  std::span<float> pending_;
  bool has_pending_values_ = false;
};

}  // namespace shardline::reducer
