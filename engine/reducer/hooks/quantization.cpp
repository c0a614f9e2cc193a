#include "engine/reducer/hooks/quantization.h"

#include "engine/reducer/hooks/layout.h"
#include "ops/compression.h"
#include "ops/kernels.h"

namespace shardline::reducer {
namespace {

float* get_absmax_data(ByteSpan buffer, const QuantizedMessage::QuantizedSlice& slice) {
  return reinterpret_cast<float*>(&buffer[slice.absmax_offset.value()]);
}

std::int8_t* get_codes_data(ByteSpan buffer, const QuantizedMessage::QuantizedSlice& slice) {
  return reinterpret_cast<std::int8_t*>(&buffer[slice.codes_offset.value()]);
}

// The state of one reduce() call. Its scratch buffers must match compute_scratch_sizes() in
// cost.cpp.
class QuantizationPass {
 public:
  QuantizationPass(GradBucket& bucket, const QuantizerLayout& layout,
                   ops::CompressionKernels& compression)
      : bucket_(bucket),
        compression_(compression),
        result_(view_of(bucket.allocate_scratch<float>(bucket.get_numel()))),
        absmax_(bucket.allocate_scratch<float>(layout.absmax_count)),
        chunk_absmax_(bucket.allocate_scratch<float>(layout.chunk_absmax_count)),
        send_buffer_(bucket.allocate_scratch(layout.send_size)),
        receive_buffer_(bucket.allocate_scratch(layout.receive_size)) {
    bucket.set_buffer({result_});
  }

  // Each scale is computed over a full tensor or row, independent of bucket and partition
  // boundaries.
  void compute_gradient_absmax(const plan::Plan& plan) {
    std::vector<ops::AbsmaxJob> jobs;
    float* next_absmax = absmax_.data();
    for (const GradBucket::Entry& entry : bucket_.get_entries()) {
      const ops::ChannelLayout channels = {get_channel_length(plan, entry.parameter)};
      if (!entry.gradient.empty()) jobs.push_back({entry.gradient, channels, next_absmax});
      absmax_by_entry_.push_back(
          std::exchange(next_absmax, next_absmax + channels.count_channels(entry.numel)));
    }
    enqueue_absmax(std::move(jobs));
  }

  // Writes the mean of this rank's partition to `result_`.
  void reduce_scatter(std::span<const QuantizedMessage> messages) {
    const int rank = bucket_.get_process_group().get_rank();
    const Bytes stride = messages[rank].size;
    const std::vector<ByteSpan> send_buffers = get_send_buffers(messages);
    std::vector<comm::SendRecvBuffers> peer_buffers;
    std::vector<ops::CopyJob> copies;
    std::vector<ops::QuantizeJob> jobs;
    for (int peer = 0; peer < std::ssize(messages); ++peer) {
      const ByteSpan peer_receive_buffer = subspan(receive_buffer_, stride * peer, stride);
      const ByteSpan peer_send_buffer = peer == rank ? peer_receive_buffer : send_buffers[peer];
      peer_buffers.push_back({peer_send_buffer, peer_receive_buffer});
      for (const QuantizedMessage::QuantizedSlice& slice : messages[peer].slices) {
        const GradBucket::Entry& entry = bucket_.find_entry(slice.parameter);
        const ByteSpan scales = subspan(peer_send_buffer, slice.absmax_offset,
                                        size_of<float>(slice.channels.count_channels(slice.numel)));
        if (entry.gradient.empty()) {
          copies.push_back({nullptr, scales});
          copies.push_back(
              {nullptr, subspan(peer_send_buffer, slice.codes_offset, Bytes(slice.numel))});
          continue;
        }
        const float* absmax = absmax_by_entry_[&entry - bucket_.get_entries().data()] +
                              slice.parameter_offset / slice.channels.channel_numel;
        copies.push_back({reinterpret_cast<const std::byte*>(absmax), scales});
        jobs.push_back({entry.gradient.slice(slice.parameter_offset, slice.numel), slice.channels,
                        absmax, get_codes_data(peer_send_buffer, slice)});
      }
    }
    bucket_.get_kernels().copy(bucket_.stream(), std::move(copies));
    compression_.run(bucket_.stream(), std::move(jobs));
    bucket_.get_process_group().all_to_all(bucket_.stream(), bucket_.get_label(),
                                           std::move(peer_buffers));
    dequantize_message(messages[rank], receive_buffer_,
                       bucket_.get_process_group().get_world_size());
  }

  // All-gathers the quantized means into `result_`. Each owner also dequantizes its own message, so
  // the result is bitwise identical on all ranks.
  void all_gather(std::span<const QuantizedMessage> messages) {
    const int rank = bucket_.get_process_group().get_rank();
    const std::vector<ByteSpan> send_buffers = get_send_buffers(messages);
    std::vector<ops::AbsmaxJob> absmax_jobs;
    std::vector<ops::QuantizeJob> jobs;
    for (const QuantizedMessage::QuantizedSlice& slice : messages[rank].slices) {
      absmax_jobs.push_back(
          {get_result_slice(slice), slice.channels, get_absmax_data(send_buffers[rank], slice)});
      jobs.push_back({get_result_slice(slice), slice.channels, absmax_jobs.back().absmax,
                      get_codes_data(send_buffers[rank], slice)});
    }
    enqueue_absmax(std::move(absmax_jobs));
    compression_.run(bucket_.stream(), std::move(jobs));

    std::vector<comm::SendRecvBuffers> peer_buffers;
    peer_buffers.reserve(send_buffers.size());
    for (const ByteSpan peer_send_buffer : send_buffers) {
      peer_buffers.push_back({send_buffers[rank], peer_send_buffer});
    }
    bucket_.get_process_group().all_to_all(bucket_.stream(), bucket_.get_label(),
                                           std::move(peer_buffers));
    for (std::size_t owner = 0; owner < messages.size(); ++owner) {
      dequantize_message(messages[owner], send_buffers[owner], 1);
    }
  }

 private:
  std::vector<ByteSpan> get_send_buffers(std::span<const QuantizedMessage> messages) const {
    std::vector<ByteSpan> send_buffers;
    Bytes offset;
    for (const QuantizedMessage& message : messages) {
      send_buffers.push_back(
          subspan(send_buffer_, std::exchange(offset, offset + message.size), message.size));
    }
    return send_buffers;
  }

  TensorView get_result_slice(const QuantizedMessage::QuantizedSlice& slice) const {
    return result_.slice(bucket_.find_entry(slice.parameter).offset + slice.parameter_offset,
                         slice.numel);
  }

  void enqueue_absmax(std::vector<ops::AbsmaxJob> jobs) {
    std::vector<ops::AbsmaxJob> second_pass_jobs;
    std::span<float> remaining = chunk_absmax_;
    for (ops::AbsmaxJob& job : jobs) {
      const Elements chunk_count = ceil_div(job.values.numel, kAbsmaxChunkNumel);
      if (chunk_count == 1 || job.channels.count_channels(job.values.numel) > 1) continue;
      second_pass_jobs.push_back(
          {view_of(remaining.first(chunk_count)), {chunk_count}, job.absmax});
      job = {job.values, {kAbsmaxChunkNumel}, remaining.data()};
      remaining = remaining.subspan(chunk_count);
    }
    compression_.run(bucket_.stream(), std::move(jobs));
    compression_.run(bucket_.stream(), std::move(second_pass_jobs));
  }

  // `buffer` contains `input_count` consecutive messages with the layout `message`. Writes their
  // mean to `result_`.
  void dequantize_message(const QuantizedMessage& message, ByteSpan buffer, int input_count) {
    std::vector<ops::DequantizeJob> jobs;
    jobs.reserve(message.slices.size());
    for (const QuantizedMessage::QuantizedSlice& slice : message.slices) {
      jobs.push_back({get_codes_data(buffer, slice), get_absmax_data(buffer, slice), slice.channels,
                      input_count, message.size, get_result_slice(slice).as<float>(), slice.numel});
    }
    compression_.run(bucket_.stream(), std::move(jobs));
  }

  GradBucket& bucket_;
  ops::CompressionKernels& compression_;
  TensorView result_;
  std::span<float> absmax_;
  std::span<float> chunk_absmax_;
  ByteSpan send_buffer_;
  ByteSpan receive_buffer_;
  std::vector<const float*> absmax_by_entry_;
};

class QuantizationHook final : public CommHook {
 public:
  QuantizationHook(const plan::Plan& plan, std::unique_ptr<ops::CompressionKernels> compression)
      : plan_(plan), compression_(std::move(compression)) {}

  void reduce(GradBucket& bucket) override {
    const plan::BucketGroup& bucket_group = plan_.bucket_groups[bucket.index()];
    QuantizationPass pass(bucket, compute_quantizer_layout(plan_, bucket_group), *compression_);
    pass.compute_gradient_absmax(plan_);
    for (const int bucket_index : bucket_group.buckets) {
      const std::vector<QuantizedMessage> messages =
          compute_quantized_messages(plan_, plan_.buckets[bucket_index]);
      pass.reduce_scatter(messages);
      if (bucket.needs_full_result() && messages.size() > 1) pass.all_gather(messages);
    }
  }

  bool ranks_agree() const override { return true; }

 private:
  const plan::Plan& plan_;
  std::unique_ptr<ops::CompressionKernels> compression_;
};

}  // namespace

std::unique_ptr<CommHook> create_quantization_hook(const plan::Plan& plan,
                                                   accelerator::Accelerator& accelerator,
                                                   const ops::cpu::ThreadPool& thread_pool) {
  return std::make_unique<QuantizationHook>(plan,
                                            ops::create_compression(accelerator, thread_pool));
}

}  // namespace shardline::reducer
