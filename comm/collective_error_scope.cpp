#include "comm/collective_error_scope.h"

#include <array>

namespace shardline::comm {

void CollectiveErrorScope::run(const std::function<void()>& function) {
  if (has_failed_) return;
  try {
    function();
  } catch (const std::exception&) {
    const std::lock_guard lock(mutex_);
    if (!has_failed_.exchange(true)) first_exception_ = std::current_exception();
  }
}

void CollectiveErrorScope::propagate_error(const std::string& label) {
  using Message = std::array<char, 1024>;
  const auto all_gather_messages = [&](std::string_view text) {
    Message local_message{};
    text.copy(local_message.data(), local_message.size() - 1);
    return communicator_.all_gather(label, local_message);
  };
  try {
    if (has_failed_) std::rethrow_exception(first_exception_);
  } catch (const std::exception& error) {
    all_gather_messages(*error.what() != '\0' ? error.what() : "It was interrupted.");
    std::throw_with_nested(CheckpointError("{}", error.what()));
  }
  const std::vector<Message> messages = all_gather_messages("");
  for (std::size_t rank = 0; rank < messages.size(); ++rank) {
    if (messages[rank][0] == '\0') continue;
    throw CheckpointError("Rank {} failed while {}. {}", rank, label, messages[rank].data());
  }
}

}  // namespace shardline::comm
