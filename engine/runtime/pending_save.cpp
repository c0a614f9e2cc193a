#include "engine/runtime/pending_save.h"

#include <iostream>

namespace shardline::runtime {

void PendingSave::finish() {
  if (!handle_) return;
  const auto stall = context_.profiler.start_stall(Stall::kDisk, "save");
  const checkpoint::SaveHandle handle = *handle_;
  handle_.reset();
  while (!handle.is_done(std::chrono::hours(1))) {
  }
  components_.tile_store.check_io_errors();
  // A rank that has seen the error in wait() must still throw together with those that have not.
  const std::uint8_t is_unreported = handle.get_unreported_error() ? 1 : 0;
  const std::string label = "finishing an asynchronous save";
  if (context_.communicator.all_reduce_max(label, {is_unreported})[0] == 0) return;
  try {
    handle.wait();
  } catch (const CheckpointError& error) {
    throw CheckpointError("The previous save failed, so this call did nothing. {}", error.what());
  }
}

void PendingSave::finish_noexcept() noexcept {
  try {
    if (handle_ && (!handle_->is_done() || handle_->get_unreported_error())) handle_->wait();
  } catch (const std::exception& error) {
    std::cerr << "shardline: An asynchronous save failed. " << error.what() << '\n';
  }
}

}  // namespace shardline::runtime
