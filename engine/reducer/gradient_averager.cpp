#include "engine/reducer/gradient_averager.h"

#include <algorithm>

namespace shardline::reducer {

GradientAverager::GradientAverager(const plan::Plan& plan, const Context& context,
                                   Bytes max_buffer_size)
    : plan_(plan), context_(context), max_buffer_size_(max_buffer_size) {}

void GradientAverager::average_gradient(int parameter, TensorView gradient) {
  const Parameter& model_parameter = plan_.get_parameter(parameter);
  if (model_parameter.group) {
    throw UsageError(
        "average_gradient: '{}' is in parameter group {}. Pass its gradient to add_gradient().",
        model_parameter.name, *model_parameter.group);
  }
  if (gradient.numel != plan_.parameter_layouts[parameter].numel) {
    throw UsageError("Gradient size mismatch for parameter '{}': expected {} elements, got {}.",
                     model_parameter.name, plan_.parameter_layouts[parameter].numel,
                     gradient.numel);
  }
  if (plan_.machine.world_size == 1 || gradient.empty()) return;

  const comm::Communicator& communicator = context_.mesh[model_parameter.get_process_group_kind()];
  if (receive_buffer_.size() == Bytes()) {
    receive_buffer_ = context_.accelerator.allocate(compute_buffer_size());
  }
  const Bytes block_per_rank =
      get_size_in_bytes(ops::kBlockNumel * communicator.get_world_size(), gradient.dtype);
  const Elements chunk_numel =
      receive_buffer_.size() / block_per_rank * ops::kBlockNumel * communicator.get_world_size();

  const std::string label = fmt::format("averaging the {} gradient of '{}'",
                                        to_string(gradient.dtype), model_parameter.name);
  const auto stall = context_.profiler.start_stall(Stall::kNetwork, label);
  communicator.verify_collective_order(label);
  accelerator::Stream& caller_stream = context_.accelerator.get_current_stream();
  communicator.device.stream->wait_event(caller_stream.record_event());
  for (Elements offset = 0; offset < gradient.numel; offset += chunk_numel) {
    const Elements numel = std::min(chunk_numel, gradient.numel - offset);
    average_chunk(communicator, label, gradient.slice(offset, numel));
  }
  caller_stream.wait_event(communicator.device.stream->record_event());
}

// The result is a multiple of one fp32 block per rank.
Bytes GradientAverager::compute_buffer_size() const {
  Elements max_numel = 0;
  for (std::size_t p = 0; p < plan_.parameter_layouts.size(); ++p) {
    if (!plan_.model.parameters[p].group) {
      max_numel = std::max(max_numel, plan_.parameter_layouts[p].numel);
    }
  }
  return round_up(std::min(size_of<float>(max_numel), max_buffer_size_),
                  size_of<float>(ops::kBlockNumel * plan_.machine.world_size));
}

void GradientAverager::average_chunk(const comm::Communicator& communicator,
                                     const std::string& label, TensorView chunk) {
  // Partitions are multiples of the block size, so the last may be short or empty.
  const Elements partition_numel =
      ceil_div(chunk.numel, ops::kBlockNumel * communicator.get_world_size()) * ops::kBlockNumel;
  const auto get_partition = [&](int rank) {
    const Elements offset = std::min(partition_numel * rank, chunk.numel);
    return chunk.slice(offset, std::min(partition_numel, chunk.numel - offset));
  };
  const TensorView local = get_partition(communicator.get_rank());
  const TensorView received = {receive_buffer_.get_bytes().data(),
                               partition_numel * communicator.get_world_size(), chunk.dtype};

  std::vector<comm::SendRecvBuffers> scatter_buffers(communicator.get_world_size());
  std::vector<comm::SendRecvBuffers> gather_buffers(communicator.get_world_size());
  for (int peer = 0; peer < communicator.get_world_size(); ++peer) {
    if (peer == communicator.get_rank()) continue;
    scatter_buffers[peer] = {get_partition(peer).get_bytes(),
                             received.slice(partition_numel * peer, local.numel).get_bytes()};
    gather_buffers[peer] = {local.get_bytes(), get_partition(peer).get_bytes()};
  }

  accelerator::Stream& stream = *communicator.device.stream;
  communicator.device.group->all_to_all(stream, label, std::move(scatter_buffers));
  if (!local.empty()) {
    const ops::ReduceInputs inputs = {.dtype = chunk.dtype,
                                      .local = local.data,
                                      .local_index = communicator.get_rank(),
                                      .input_count = communicator.get_world_size(),
                                      .received = received.data,
                                      .stride = get_size_in_bytes(partition_numel, chunk.dtype)};
    // Expert gradients cover all ranks' tokens, so they are also divided by the world size.
    const auto divisor = static_cast<float>(plan_.machine.world_size);
    context_.kernels.accumulate(stream, {{.inputs = inputs, .divisor = divisor, .result = local}});
  }
  communicator.device.group->all_to_all(stream, label, std::move(gather_buffers));
}

}  // namespace shardline::reducer
