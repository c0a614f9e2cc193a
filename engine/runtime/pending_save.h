#pragma once

#include "engine/runtime/components.h"

namespace shardline::runtime {

// The asynchronous save that the engine has not waited for yet. It is set on all ranks or on none.
class PendingSave {
 public:
  PendingSave(RuntimeContext& context, Components& components)
      : context_(context), components_(components) {}

  void set_handle(checkpoint::SaveHandle handle) { handle_ = std::move(handle); }
  // Whether the save has failed on this rank, and SaveHandle::wait() has not thrown its error.
  bool has_unreported_error() const { return handle_ && handle_->get_unreported_error(); }

  // A collective if a save is pending. Waits for it, and throws its error as a CheckpointError on
  // all ranks, unless SaveHandle::wait() has thrown it on all ranks.
  void finish();
  // For the engine's destructor. Waits without a collective, and prints an unreported error to
  // stderr.
  void finish_noexcept() noexcept;

 private:
  RuntimeContext& context_;
  Components& components_;
  std::optional<checkpoint::SaveHandle> handle_;
};

}  // namespace shardline::runtime
