#pragma once

#include "comm/communicator.h"
#include "engine/plan/plan.h"
#include "engine/reducer/grad_bucket.h"
#include "engine/reducer/workspace.h"
#include "ops/kernels.h"

namespace shardline::reducer {

// The GradBucket of one plan::BucketGroup in one reduction.
class GradBucketImpl final : public GradBucket {
 public:
  struct Context {
    const plan::Plan& plan;
    const comm::Communicator& communicator;  // For the bucket group's process group.
    ops::Kernels& kernels;
    Workspace& workspace;
  };

  // `gradients` has an entry for each parameter of bucket group `index`. Those that are not empty
  // have `gradient_dtype`.
  GradBucketImpl(const Context& context, int index, DType gradient_dtype,
                 std::span<const ConstTensorView> gradients, std::string label);

  int index() const override { return index_; }
  bool is_last() const override { return index_ + 1 == std::ssize(context_.plan.bucket_groups); }
  std::span<const Entry> get_entries() const override { return entries_; }
  const Entry& find_entry(int parameter) const override;
  Elements get_numel() const override { return get_bucket_group().numel; }
  DType get_dtype() const override { return get_bucket_group().dtype; }
  const SharedTensor& buffer() override;
  TensorView get_gradient(std::size_t entry_index) override {
    return buffer().values.slice(entries_.at(entry_index).offset, entries_[entry_index].numel);
  }
  void set_buffer(SharedTensor values) override;
  comm::ProcessGroupKind get_process_group_kind() const override {
    return get_bucket_group().group_info.kind;
  }
  comm::ProcessGroup& get_process_group() const override {
    return *context_.communicator.device.group;
  }
  accelerator::Stream& stream() const override { return *context_.communicator.device.stream; }
  const std::string& get_label() const override { return label_; }
  ops::Kernels& get_kernels() const override { return context_.kernels; }
  ByteSpan allocate_scratch(Bytes size) override {
    return context_.workspace.acquire_buffer(size)->get_bytes().first(size.value());
  }
  void average(TensorView values) override;
  std::vector<std::vector<Range>> get_owned_ranges() const override;
  bool needs_full_result() const override { return !context_.plan.shards_optimizer_state; }
  void use_reduce_scatter(std::optional<DType> communication_dtype) override {
    communication_dtype_ = communication_dtype.value_or(gradient_dtype_);
    is_compressed_ = communication_dtype.has_value();
  }
  void then(std::function<void(GradBucket&)> callback) override {
    finish_callback_ = std::move(callback);
  }

  // The remaining methods are for the reducer, after the hook has returned.

  const plan::BucketGroup& get_bucket_group() const { return context_.plan.bucket_groups[index_]; }
  DType get_gradient_dtype() const { return gradient_dtype_; }
  // Set if the hook has called use_reduce_scatter().
  std::optional<DType> get_communication_dtype() const { return communication_dtype_; }
  // Whether the hook passed a dtype to use_reduce_scatter().
  bool is_compressed() const { return is_compressed_; }

  bool has_finish_callback() const { return static_cast<bool>(finish_callback_); }
  void run_finish_callback() { std::exchange(finish_callback_, {})(*this); }

  // Compares checksums of buffer() across the ranks. If they differ, replaces each range of
  // get_owned_ranges() with its owner's values. Blocks until stream() is idle.
  void reconcile_replicas();

 private:
  Context context_;
  int index_;
  DType gradient_dtype_;
  std::string label_;
  std::vector<Entry> entries_;
  // The last element is buffer(). Enqueued work may still use the others.
  std::vector<SharedTensor> buffers_;
  std::optional<DType> communication_dtype_;
  bool is_compressed_ = false;
  std::function<void(GradBucket&)> finish_callback_;
};

}  // namespace shardline::reducer
