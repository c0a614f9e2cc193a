#include "engine/reducer/reducer.h"

#include "base/error.h"
#include "engine/reducer/hooks/factory.h"

namespace shardline::reducer {
namespace {

// The unreduced gradients of a bucket group on one rank. The maximum over the ranks determines
// whether the second round reduces the group, and whether it sends the fp32 local sum.
enum UnreducedState : std::uint8_t { kNoGradients, kPendingGradients, kLocalSum };

// Converts UsageError, which is recoverable, to a fatal Error, because the ranks may have stopped
// at different collectives of the hook.
void call_hook(const auto& callback) {
  try {
    callback();
  } catch (const UsageError& error) {
    throw Error("The comm hook failed: {}", error.what());
  }
}

}  // namespace

Reducer::Reducer(const plan::Plan& plan, const Context& context, GradientSink sink)
    : plan_(plan),
      context_(context),
      communicator_(context.mesh.get_world()),
      sink_(std::move(sink)),
      reduce_scatter_(plan, context.accelerator),
      workspaces_(ReduceScatter::kMaxInFlight, Workspace(context.accelerator)),
      hook_(create_hook(plan, context.accelerator, context.thread_pool)),
      has_custom_hook_(plan.hook.type != config::HookType::kAllReduce),
      bucket_groups_(plan.bucket_groups.size()) {
  discard_gradients();
}

void Reducer::set_hook(std::shared_ptr<CommHook> hook) {
  if (!hook) throw UsageError("register_comm_hook: hook must not be null.");
  if (std::exchange(has_custom_hook_, true)) {
    throw UsageError(
        "register_comm_hook: the engine has a comm hook already, from an earlier call or from "
        "reducer.hook in the config. Only one hook is supported: remove one, or call one from the "
        "other.");
  }
  hook_ = std::move(hook);
}

void Reducer::set_deferred(bool is_deferred) {
  // Local accumulation is useful only if it saves communication.
  is_deferring_ = is_deferred && can_defer();
}

void Reducer::validate_gradient(int parameter, const Gradient& gradient) const {
  const Parameter& model_parameter = plan_.get_parameter(parameter);
  const Elements numel = plan_.parameter_layouts[parameter].numel;
  if (!model_parameter.group) {
    throw UsageError("Parameter '{}' is frozen, so it cannot receive a gradient.",
                     model_parameter.name);
  }
  if (gradient.values.dtype != model_parameter.dtype || gradient.values.numel != numel) {
    throw UsageError(
        "Gradient mismatch for parameter '{}': expected {} {} elements, got {} {} elements. Cast "
        "or resize the model before creating its engine.",
        model_parameter.name, numel, to_string(model_parameter.dtype), gradient.values.numel,
        to_string(gradient.values.dtype));
  }
}

void Reducer::add_gradient(int parameter, const Gradient& gradient) {
  if (gradient.values.empty()) return;
  const int bucket_group = plan_.parameter_layouts[parameter].bucket_group;
  const std::size_t slice_index =
      plan::find_slice_index(plan_.bucket_groups[bucket_group].slices, parameter);
  Gradient& pending_gradient = bucket_groups_[bucket_group].pending_gradients[slice_index];
  if (is_deferring_ || !pending_gradient.values.empty()) {
    add_to_local_sum(bucket_group, slice_index, gradient.values);
  } else {
    pending_gradient = gradient;
    ++bucket_groups_[bucket_group].ready_count;
  }
  while (!is_deferring_ && next_bucket_group_ < std::ssize(bucket_groups_) &&
         bucket_groups_[next_bucket_group_].ready_count ==
             bucket_groups_[next_bucket_group_].pending_gradients.size()) {
    launch_next_reduction();
  }

  std::size_t incomplete_count = pending_reductions_.size();
  for (auto reduction = pending_reductions_.begin();
       incomplete_count > 0 && reduction->done_event.is_done(); ++reduction) {
    --incomplete_count;
  }
  order_caller_after_reductions(incomplete_count);
}

void Reducer::end_unit_backward(int unit) {
  if (!plan_.reduces_by_unit() || is_deferring_) return;
  communicator_.verify_collective_order(
      fmt::format("reducing unit '{}' in backward {}{}", plan_.model.units[unit], backward_number_,
                  has_deferred_gradients_ ? " after no_sync" : ""));
  for (const int bucket_group : plan_.units[unit].bucket_groups) {
    launch_reduction(bucket_group, has_deferred_gradients_);
  }
}

void Reducer::end_backward() {
  if (is_deferring_) {
    has_deferred_gradients_ = true;
  } else {
    while (next_bucket_group_ < std::ssize(bucket_groups_)) launch_next_reduction();
    launch_unreduced_groups();
  }
  reset_backward_state();
  ++backward_number_;
}

void Reducer::abort_backward() {
  for (int b = 0; b < std::ssize(bucket_groups_); ++b) take_pending_gradients(b);
  reset_backward_state();
  ++backward_number_;
}

void Reducer::flush() {
  if (has_deferred_gradients_) launch_unreduced_groups();
  reset_backward_state();
}

void Reducer::discard_gradients() {
  for (int b = 0; b < std::ssize(bucket_groups_); ++b) {
    take_pending_gradients(b);
    bucket_groups_[b].has_local_sum = false;
  }
  has_deferred_gradients_ = false;
  reset_backward_state();
}

std::span<float> Reducer::get_or_create_local_sum(int bucket_group) {
  has_deferred_gradients_ = true;
  const TensorView sum = ensure_local_sum(bucket_group);
  return {sum.as<float>(), static_cast<std::size_t>(sum.numel)};
}

TensorView Reducer::ensure_local_sum(int bucket_group) {
  auto& [pending_gradients, ready_count, sum, has_sum, reduced_event] =
      bucket_groups_[bucket_group];
  if (!has_sum && hook_payload_ && hook_payload_->bucket->index() == bucket_group) {
    finish_pending_hook();
  }
  if (sum.size() == Bytes()) {
    sum = context_.accelerator.allocate(size_of<float>(plan_.bucket_groups[bucket_group].numel));
  }
  if (!std::exchange(has_sum, true)) {
    context_.accelerator.get_current_stream().wait_event(reduced_event);
    context_.accelerator.get_current_stream().fill_zero(sum.get_bytes());
  }
  return view_of(sum.as<float>());
}

void Reducer::add_to_local_sum(int bucket_group, std::size_t slice_index, ConstTensorView values) {
  const TensorView sum =
      ensure_local_sum(bucket_group)
          .slice(plan_.bucket_groups[bucket_group].slices[slice_index].offset, values.numel);
  context_.kernels.accumulate(
      context_.accelerator.get_current_stream(),
      {{.inputs = {.dtype = values.dtype, .local = values.data}, .previous = sum, .result = sum}});
}

std::vector<Gradient> Reducer::take_pending_gradients(int bucket_group) {
  bucket_groups_[bucket_group].ready_count = 0;
  return std::exchange(bucket_groups_[bucket_group].pending_gradients,
                       std::vector<Gradient>(plan_.bucket_groups[bucket_group].slices.size()));
}

void Reducer::launch_reduction(int bucket_group, bool use_local_sum) {
  finish_pending_hook();
  order_caller_after_reductions(ReduceScatter::kMaxInFlight - 1);

  const plan::BucketGroup& group = plan_.bucket_groups[bucket_group];
  const auto payload =
      std::make_shared<GradientPayload>(GradientPayload{take_pending_gradients(bucket_group)});
  std::vector<ConstTensorView> views;
  for (const plan::Slice& slice : group.slices) {
    const ConstTensorView gradient = payload->gradients[views.size()].values;
    if (use_local_sum && !gradient.empty()) add_to_local_sum(bucket_group, views.size(), gradient);
    views.push_back(use_local_sum ? ensure_local_sum(bucket_group).slice(slice.offset, slice.numel)
                                  : gradient);
  }
  if (use_local_sum) bucket_groups_[bucket_group].has_local_sum = false;
  if (use_local_sum && plan_.shards_gradients) {
    payload->local_sum = std::move(bucket_groups_[bucket_group].local_sum);
  }

  Workspace& workspace = workspaces_[launch_count_++ % workspaces_.size()];
  workspace.reset();
  const DType dtype = use_local_sum ? DType::kFloat32 : group.dtype;
  GradBucketImpl& bucket = payload->bucket.emplace(
      GradBucketImpl::Context{plan_, context_.mesh[group.group_info.kind], context_.kernels,
                              workspace},
      bucket_group, dtype, views,
      fmt::format("reducing bucket group {} of unit '{}' as {} in backward {}", bucket_group,
                  plan_.model.units[group.unit], to_string(dtype), backward_number_));

  // The payload must own the gradients before any work that reads them is enqueued.
  hook_payload_ = payload;
  bucket.stream().wait_event(context_.accelerator.get_current_stream().record_event());
  call_hook([&] { hook_->reduce(bucket); });
  if (!bucket.has_finish_callback()) finish_pending_hook();
}

void Reducer::finish_pending_hook() {
  if (!hook_payload_) return;
  GradBucketImpl& grad_bucket = *hook_payload_->bucket;
  if (grad_bucket.has_finish_callback()) call_hook([&] { grad_bucket.run_finish_callback(); });
  const auto wait_for_caller_stream = [&] {
    grad_bucket.stream().wait_event(context_.accelerator.get_current_stream().record_event());
  };
  if (!grad_bucket.get_communication_dtype() && grad_bucket.needs_full_result() &&
      grad_bucket.get_process_group().get_world_size() > 1 && !hook_->ranks_agree()) {
    wait_for_caller_stream();
    grad_bucket.reconcile_replicas();
  }

  const std::vector<int>& buckets = grad_bucket.get_bucket_group().buckets;
  for (auto b = buckets.rbegin(); b != buckets.rend(); ++b) {
    order_caller_after_reductions(ReduceScatter::kMaxInFlight - 1);
    wait_for_caller_stream();
    std::vector<ops::ReduceInputs> inputs =
        reduce_scatter_.reduce_bucket(grad_bucket, plan_.buckets[*b]);
    PendingReduction& reduction = pending_reductions_.emplace_back(
        PendingReduction{*b, hook_payload_, grad_bucket.stream().record_event()});
    reduction.done_event = bucket_groups_[grad_bucket.index()].reduced_event =
        sink_(*b, std::move(inputs), reduction.received_event);
  }
  hook_payload_.reset();
}

void Reducer::launch_next_reduction() {
  if (next_bucket_group_ == 0) {
    communicator_.verify_collective_order(
        fmt::format("reducing backward {}{}", backward_number_,
                    has_deferred_gradients_ ? " after no_sync" : ""));
  }
  launch_reduction(next_bucket_group_++, has_deferred_gradients_);
}

void Reducer::launch_unreduced_groups() {
  finish_pending_hook();
  std::vector<std::uint8_t> unreduced_states;
  unreduced_states.reserve(bucket_groups_.size());
  for (const BucketGroupState& state : bucket_groups_) {
    unreduced_states.push_back(state.has_local_sum     ? kLocalSum
                               : state.ready_count > 0 ? kPendingGradients
                                                       : kNoGradients);
  }
  {
    const auto stall = context_.profiler.start_stall(Stall::kNetwork, "end of backward");
    unreduced_states = communicator_.all_reduce_max(
        fmt::format("ending backward {}", backward_number_), std::move(unreduced_states));
  }
  for (int b = 0; b < std::ssize(unreduced_states); ++b) {
    if (unreduced_states[b] != kNoGradients) launch_reduction(b, unreduced_states[b] == kLocalSum);
  }
  has_deferred_gradients_ = false;
}

// Also applies backpressure when backward is faster than the network, which bounds memory use.
void Reducer::order_caller_after_reductions(std::size_t max_pending_count) {
  const auto wait_for_event = [&](Stall cause, const accelerator::Event& event) {
    const auto stall = context_.profiler.start_stall(cause, "gradients");
    context_.accelerator.get_current_stream().wait_event(event);
  };
  for (; pending_reductions_.size() > max_pending_count; pending_reductions_.pop_front()) {
    const PendingReduction& oldest = pending_reductions_.front();
    wait_for_event(Stall::kNetwork, oldest.received_event);
    wait_for_event(plan_.buckets[oldest.bucket].get_stall_cause(plan::BufferKind::kGradient),
                   oldest.done_event);
    if (oldest.payload->local_sum.size() > Bytes()) oldest.done_event.synchronize();
  }
}

void Reducer::reset_backward_state() {
  finish_pending_hook();
  order_caller_after_reductions(0);
  next_bucket_group_ = plan_.reduces_by_unit() ? static_cast<int>(bucket_groups_.size()) : 0;
  launch_count_ = 0;
}

}  // namespace shardline::reducer
