#include "engine/data_parallel.h"

#include <algorithm>

#include "engine/reducer/reducer.h"
#include "engine/runtime/context.h"

namespace shardline {

class DataParallel::Impl {
 public:
  Impl(Model model, Config config, const Resources& resources)
      : context_(std::move(model), std::move(config), resources),
        averaged_gradients_(context_.plan.model.parameters.size()),
        is_bucket_filled_(context_.plan.buckets.size()),
        has_gradient_(averaged_gradients_.size()),
        reducer_(context_.plan,
                 {*context_.accelerator, *context_.kernels, context_.thread_pool, context_.mesh,
                  context_.profiler},
                 std::bind_front(&Impl::accumulate_bucket, this)) {
    for (const plan::BucketGroup& group : context_.plan.bucket_groups) {
      buffers_.push_back(
          context_.accelerator->allocate(get_size_in_bytes(group.numel, group.dtype)));
      const TensorView flat = {buffers_.back().get_bytes().data(), group.numel, group.dtype};
      for (const plan::Slice& slice : group.slices) {
        averaged_gradients_[slice.parameter] = flat.slice(slice.offset, slice.numel);
      }
    }
  }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  ~Impl() {
    context_.drain();
    context_.accelerator->get_current_stream().synchronize_noexcept();
  }

  runtime::RuntimeContext& get_context() { return context_; }

  void register_comm_hook(std::shared_ptr<CommHook> hook) {
    reducer_.set_hook(std::move(hook));
    notify_comm_hook({});
  }

  void add_gradient(int parameter, const Gradient& gradient) {
    reducer_.validate_gradient(parameter, gradient);
    has_gradient_[parameter] = 1;
    reducer_.add_gradient(parameter, gradient);
  }

  std::span<const TensorView> end_backward() {
    reducer_.end_backward();
    is_bucket_filled_.assign(is_bucket_filled_.size(), false);
    return averaged_gradients_;
  }

  void end_step(bool applied, double next_loss_scale) {
    std::vector flags = context_.communicator.all_reduce_max("ending a step", has_gradient_);
    std::ranges::fill(has_gradient_, 0);
    if (!applied) flags.clear();
    update_count_ += applied ? 1 : 0;
    loss_scale_ = next_loss_scale;
    notify_comm_hook(flags);
  }

 private:
  // A reducer::Reducer::GradientSink. It runs on the stream that produces `inputs`.
  accelerator::Event accumulate_bucket(int bucket, std::vector<ops::ReduceInputs> inputs,
                                       const accelerator::Event& /*ready*/) {
    const auto world_size = static_cast<float>(context_.communicator.get_world_size());
    std::vector<ops::AccumulateJob> jobs;
    for (const plan::Slice& slice : context_.plan.buckets[bucket].shard_slices) {
      const TensorView result =
          averaged_gradients_[slice.parameter].slice(slice.parameter_offset, slice.numel);
      jobs.push_back({.inputs = inputs[jobs.size()],
                      .previous = is_bucket_filled_[bucket] ? result : TensorView(),
                      .previous_scale = world_size,
                      .divisor = world_size,
                      .result = result});
    }
    is_bucket_filled_[bucket] = true;
    accelerator::Stream& stream = *context_.communicator.device.stream;
    context_.kernels->accumulate(stream, std::move(jobs));
    return stream.record_event();
  }

  void notify_comm_hook(std::span<const std::uint8_t> applied) {
    CommHook& hook = reducer_.get_hook();
    if (hook.keeps_state()) hook.settle({applied, update_count_, loss_scale_});
  }

  runtime::RuntimeContext context_;
  std::vector<accelerator::Buffer> buffers_;    // By bucket group.
  std::vector<TensorView> averaged_gradients_;  // By parameter: views of `buffers_`.
  std::vector<bool> is_bucket_filled_;          // By bucket, in this backward pass.
  std::vector<std::uint8_t> has_gradient_;      // By parameter, since end_step().
  std::int64_t update_count_ = 0;
  double loss_scale_ = 1;
  reducer::Reducer reducer_;
};

DataParallel::DataParallel(Model model, const Config& config, Resources resources) {
  const Config stage0_config = {.device = config.device,
                                .zero = {.stage = 0},
                                .reducer = config.reducer,
                                .threads = config.threads,
                                .timeout = config.timeout};
  runtime::start_runtime(stage0_config, resources, [&] {
    impl_ = std::make_unique<Impl>(std::move(model), stage0_config, resources);
  });
}

DataParallel::~DataParallel() = default;

void DataParallel::register_comm_hook(std::shared_ptr<CommHook> hook) {
  impl_->get_context().run_or_abort([&] { impl_->register_comm_hook(std::move(hook)); });
}

void DataParallel::add_gradient(int parameter, const Gradient& gradient) {
  impl_->get_context().run_or_abort([&] { impl_->add_gradient(parameter, gradient); });
}

std::span<const TensorView> DataParallel::finish() {
  return impl_->get_context().run_or_abort([&] { return impl_->end_backward(); });
}

void DataParallel::settle(bool applied, double next_loss_scale) {
  impl_->get_context().run_or_abort([&] { impl_->end_step(applied, next_loss_scale); });
}

Bytes DataParallel::get_bytes_sent() const {
  return impl_->get_context().mesh.get_bytes_sent();
}

}  // namespace shardline
