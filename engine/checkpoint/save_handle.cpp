#include "engine/checkpoint/checkpoint.h"

namespace shardline::checkpoint {

void SaveHandle::wait() const {
  if (!result_.valid()) return;
  result_.wait();
  *is_reported_ = true;
  result_.get();
}

bool SaveHandle::is_done(std::chrono::milliseconds timeout) const {
  return !result_.valid() || result_.wait_for(timeout) == std::future_status::ready;
}

std::exception_ptr SaveHandle::get_unreported_error() const {
  if (!result_.valid() || *is_reported_ || !is_done()) return nullptr;
  try {
    result_.get();
  } catch (const std::exception&) {
    return std::current_exception();
  }
  return nullptr;
}

}  // namespace shardline::checkpoint
