#include "engine/runtime/expert_parallel.h"

#include "ops/conversions.h"

namespace shardline::runtime {

using comm::ProcessGroupKind;

std::vector<std::int64_t> ExpertParallel::exchange_counts(const std::string& label,
                                                          const std::vector<std::int64_t>& counts) {
  const auto group_size = static_cast<std::size_t>(context_.plan.expert_parallel_size);
  if (counts.size() % group_size != 0) {
    throw UsageError(
        "exchange_counts: counts.size() ({}) must be divisible by experts.parallel_size ({}).",
        counts.size(), group_size);
  }
  std::vector<std::int64_t> received = counts;
  if (group_size == 1) return received;

  const std::size_t counts_per_rank = counts.size() / group_size;
  std::vector<comm::SendRecvBuffers> buffers;
  for (std::size_t peer = 0; peer < group_size; ++peer) {
    const std::size_t offset = peer * counts_per_rank;
    buffers.push_back(
        {std::as_bytes(std::span(counts).subspan(offset, counts_per_rank)),
         std::as_writable_bytes(std::span(received).subspan(offset, counts_per_rank))});
  }
  const auto stall = context_.profiler.start_stall(Stall::kNetwork, label);
  const auto& [group, stream] = context_.mesh[ProcessGroupKind::kExpertParallel].host;
  group->all_to_all(*stream, fmt::format("{} ({} counts)", label, counts.size()),
                    std::move(buffers));
  stream->synchronize();
  return received;
}

void ExpertParallel::exchange(const std::string& label,
                              std::vector<comm::SendRecvBuffers> buffers) {
  const auto [kind, rank, group_size] =
      context_.plan.get_group_info(ProcessGroupKind::kExpertParallel);
  if (std::ssize(buffers) != group_size ||
      buffers[rank].send.size() != buffers[rank].receive.size()) {
    throw UsageError(
        "exchange: buffers must have an entry for each of the {} ranks of the expert-parallel "
        "group, and the send and receive sizes of this rank's entry must be equal.",
        group_size);
  }
  accelerator::Stream& caller_stream = context_.accelerator->get_current_stream();
  const auto [send, receive] = buffers[rank];
  if (group_size == 1) return caller_stream.copy(send, receive);

  const comm::Communicator& communicator = context_.mesh[kind];
  const auto stall = context_.profiler.start_stall(Stall::kNetwork, label);
  communicator.verify_collective_order(label);
  const auto& [group, stream] = communicator.device;
  stream->wait_event(caller_stream.record_event());
  group->all_to_all(*stream, label, std::move(buffers));
  caller_stream.copy(send, receive);
  caller_stream.wait_event(stream->record_event());
}

void ExpertParallel::check_split_parameter(int parameter, ConstTensorView full_tensor) const {
  const Parameter& metadata = context_.plan.get_parameter(parameter);
  // With an expert_parallel_size of 1, the planner has changed every Spread to kShared.
  const bool is_split =
      metadata.spread == Spread::kSplit || context_.plan.expert_parallel_size == 1;
  if (!is_split || full_tensor.numel != plan::compute_numel(metadata.shape)) {
    throw UsageError(
        "'{}' is not a split parameter of {} elements. Pass a Spread::kSplit parameter and a "
        "tensor of its full size.",
        metadata.name, full_tensor.numel);
  }
}

void ExpertParallel::gather_experts(int parameter, TensorView full_tensor) {
  const Parameter& metadata = context_.plan.model.parameters[parameter];
  if (full_tensor.dtype != metadata.dtype) {
    throw UsageError("Output dtype mismatch for parameter '{}': expected {}, got {}.",
                     metadata.name, to_string(metadata.dtype), to_string(full_tensor.dtype));
  }
  const TensorView local = components_.parameter_coordinator.get_weight(parameter).values;
  std::vector<comm::SendRecvBuffers> buffers(context_.plan.expert_parallel_size);
  for (int peer = 0; peer < std::ssize(buffers); ++peer) {
    buffers[peer] = {local.get_bytes(),
                     full_tensor.slice(local.numel * peer, local.numel).get_bytes()};
  }
  exchange(fmt::format("gathering the experts of '{}'", metadata.name), std::move(buffers));
}

// Rank 0 converts each peer's experts into its local weight and sends them from there, its own
// last.
void ExpertParallel::scatter_experts(int parameter, ConstTensorView full_tensor) {
  const plan::Plan& plan = context_.plan;
  if (plan.get_group_info(ProcessGroupKind::kExpertDataParallel).rank > 0) return;
  const int rank = context_.communicator.get_rank();
  const TensorView local = components_.parameter_coordinator.get_weight(parameter).values;
  for (int peer = plan.expert_parallel_size; peer-- > 0;) {
    if (rank == 0 && full_tensor.data != nullptr) {
      ops::ConversionBatch conversions;
      conversions.add(full_tensor.slice(local.numel * peer, local.numel), local);
      conversions.enqueue(*context_.kernels, context_.accelerator->get_current_stream());
    }
    if (peer == 0) break;
    std::vector<comm::SendRecvBuffers> buffers(plan.expert_parallel_size);
    if (rank == 0) buffers[peer].send = local.get_bytes();
    if (rank == peer) buffers[0].receive = local.get_bytes();
    exchange(fmt::format("scattering the experts of '{}'", plan.model.parameters[parameter].name),
             buffers);
  }
}

}  // namespace shardline::runtime
