#include "engine/reducer/hooks/power_sgd.h"

#include <algorithm>

#include "base/hash.h"
#include "engine/reducer/hooks/double_buffered_state.h"
#include "engine/reducer/hooks/layout.h"
#include "ops/compression.h"
#include "ops/conversions.h"
#include "ops/kernels.h"

namespace shardline::reducer {
namespace {

using plan::Slice;

std::span<float> take_prefix(std::span<float>& remaining, Elements numel) {
  return std::exchange(remaining, remaining.subspan(numel)).first(numel);
}

template <class Job>
std::vector<Job> create_jobs(std::span<const ops::LowRankMatrix> matrices) {
  std::vector<Job> jobs;
  for (const ops::LowRankMatrix& matrix : matrices) jobs.push_back({matrix});
  return jobs;
}

// The scratch buffers of one reduce() call. They must match compute_scratch_sizes() in cost.cpp.
struct PowerSgdPass {
  PowerSgdPass(GradBucket& bucket, const LowRankLayout& layout, bool needs_staging)
      : bucket(bucket),
        layout(layout),
        work(bucket.allocate_scratch<float>(layout.padded_numel)),
        first_message(bucket.allocate_scratch<float>(layout.first_message_numel)),
        second_message(bucket.allocate_scratch<float>(layout.second_message_numel)),
        strips(bucket.allocate_scratch<float>(layout.strip_numel)),
        staging(bucket.allocate_scratch<float>(needs_staging ? layout.compressed_numel : 0)) {
    std::span<float> first_remaining = first_message;
    std::span<float> second_remaining = second_message;
    for (const Slice& slice : layout.uncompressed_slices) {
      uncompressed_tensors.push_back(view_of(take_prefix(first_remaining, slice.numel)));
    }
    for (const LowRankMatrix& matrix : layout.matrices) {
      matrices.push_back({&work[matrix.get_offset()], matrix.row_count, matrix.column_count,
                          matrix.rank, take_prefix(first_remaining, matrix.get_left_numel()).data(),
                          take_prefix(second_remaining, matrix.get_right_numel()).data()});
    }
    has_gradient_flags = first_remaining;
  }

  TensorView get_work_slice(const Slice& slice) const {
    return view_of(work).slice(slice.offset, slice.numel);
  }

  GradBucket& bucket;
  const LowRankLayout& layout;
  std::span<float> work;  // Unscaled gradients plus residuals, later overwritten by the result.
  std::span<float> first_message;
  std::span<float> second_message;
  std::span<float> strips;
  std::span<float> staging;  // For residuals that are not device-accessible.

  // Views into the buffers above.
  std::vector<TensorView> uncompressed_tensors;
  std::vector<ops::LowRankMatrix> matrices;
  // For each compressed parameter, 1 if this rank has a gradient. If the mean of a flag is zero,
  // the parameter's result is zero, so the residual of an unused parameter does not contribute to
  // the gradient norm.
  std::span<float> has_gradient_flags;
};

class PowerSgdHook final : public CommHook {
 public:
  PowerSgdHook(const plan::Plan& plan, accelerator::Accelerator& accelerator,
               const ops::cpu::ThreadPool& thread_pool);

  void reduce(GradBucket& bucket) override;
  bool ranks_agree() const override { return true; }
  bool keeps_state() const override { return true; }
  void settle(const Progress& progress) override;
  std::vector<State> state() override;
  std::vector<State> get_pending_state() override;
  std::span<float> create_pending_state(const State& committed_state) override;
  Bytes get_staged_bytes() const override { return staged_bytes_; }

 private:
  void allocate_state(accelerator::Accelerator& accelerator);
  DoubleBufferedState& find_buffered_state(const State& state) {
    return (state.elementwise ? residuals_ : right_factors_)[state.parameter];
  }
  void pack_gradients(const PowerSgdPass& pass);
  void compute_left_factors(const PowerSgdPass& pass);
  void compute_right_factors(const PowerSgdPass& pass);
  void decompress_gradients(const PowerSgdPass& pass);

  const plan::Plan& plan_;
  std::unique_ptr<ops::CompressionKernels> compression_;
  std::vector<LowRankLayout> layouts_;  // By bucket group.
  std::int64_t update_count_ = 0;
  double loss_scale_ = 1;
  Bytes staged_bytes_;

  accelerator::Buffer device_state_;
  accelerator::Buffer host_state_;
  std::span<float> constant_one_;
  // By parameter, and empty for a parameter without that state. The right factor of a matrix is
  // stored at its first parameter.
  std::vector<DoubleBufferedState> residuals_;
  std::vector<DoubleBufferedState> right_factors_;
};

PowerSgdHook::PowerSgdHook(const plan::Plan& plan, accelerator::Accelerator& accelerator,
                           const ops::cpu::ThreadPool& thread_pool)
    : plan_(plan),
      compression_(ops::create_compression(accelerator, thread_pool)),
      residuals_(plan.parameter_layouts.size()),
      right_factors_(plan.parameter_layouts.size()) {
  for (const plan::BucketGroup& bucket_group : plan.bucket_groups) {
    layouts_.push_back(compute_low_rank_layout(plan, bucket_group));
  }
  allocate_state(accelerator);
}

void PowerSgdHook::allocate_state(accelerator::Accelerator& accelerator) {
  // Calls visit_state(state, numel, tier) for each residual and right factor.
  const auto for_each_state = [&](const auto& visit_state) {
    for (std::size_t b = 0; b < layouts_.size() && plan_.hook.error_feedback; ++b) {
      for (const LowRankMatrix& matrix : layouts_[b].matrices) {
        for (const Slice& slice : matrix.slices) {
          visit_state(residuals_[slice.parameter], slice.numel,
                      get_residual_tier(plan_, plan_.bucket_groups[b]));
        }
      }
    }
    for (std::size_t b = 0; b < layouts_.size() && plan_.hook.warm_start; ++b) {
      for (const LowRankMatrix& matrix : layouts_[b].matrices) {
        visit_state(right_factors_[matrix.slices[0].parameter], matrix.get_right_numel(),
                    Tier::kDevice);
      }
    }
  };

  Elements device_numel = 1;
  Elements host_numel = 0;
  for_each_state([&](DoubleBufferedState& /*state*/, Elements numel, Tier tier) {
    (tier == Tier::kDevice ? device_numel : host_numel) += 2 * numel;
  });
  device_state_ = accelerator.allocate(size_of<float>(device_numel));
  host_state_ = accelerator.allocate_pinned(size_of<float>(host_numel), kDiskAlignment);
  std::span<float> device_remaining = device_state_.as<float>();
  std::span<float> host_remaining = host_state_.as<float>();
  std::ranges::fill(host_remaining, 0.0F);
  for_each_state([&](DoubleBufferedState& state, Elements numel, Tier tier) {
    state = DoubleBufferedState(
        take_prefix(tier == Tier::kDevice ? device_remaining : host_remaining, 2 * numel));
  });
  constant_one_ = device_remaining;

  const accelerator::Buffer host_one =
      accelerator.allocate_pinned(size_of<float>(), kDiskAlignment);
  host_one.as<float>()[0] = 1;
  accelerator.get_current_stream().fill_zero(device_state_.get_bytes());
  accelerator.get_current_stream().copy(host_one.get_bytes(),
                                        std::as_writable_bytes(constant_one_));
  accelerator.get_current_stream().synchronize();
}

void PowerSgdHook::reduce(GradBucket& bucket) {
  const LowRankLayout& layout = layouts_[bucket.index()];
  if (update_count_ < plan_.hook.start_step || layout.matrices.empty()) {
    return bucket.use_reduce_scatter();
  }

  const Tier tier = get_residual_tier(plan_, plan_.bucket_groups[bucket.index()]);
  const PowerSgdPass pass(bucket, layout,
                          plan_.hook.error_feedback && !plan_.is_device_accessible(tier));
  staged_bytes_ += size_of<float>(std::ssize(pass.staging));
  pack_gradients(pass);
  compute_left_factors(pass);
  compute_right_factors(pass);
  decompress_gradients(pass);
  bucket.set_buffer({view_of(pass.work.first(bucket.get_numel()))});
}

void PowerSgdHook::pack_gradients(const PowerSgdPass& pass) {
  GradBucket& bucket = pass.bucket;
  ops::ConversionBatch conversions;
  for (std::size_t i = 0; i < pass.uncompressed_tensors.size(); ++i) {
    conversions.add(bucket.find_entry(pass.layout.uncompressed_slices[i].parameter).gradient,
                    pass.uncompressed_tensors[i]);
  }
  conversions.add({}, view_of(pass.work.subspan(bucket.get_numel())));

  std::span<float> flags = pass.has_gradient_flags;
  std::vector<ops::AccumulateJob> accumulate_jobs;
  for (const LowRankMatrix& matrix : pass.layout.matrices) {
    for (const Slice& slice : matrix.slices) {
      const ConstTensorView gradient = bucket.find_entry(slice.parameter).gradient;
      conversions.add(gradient.empty() ? TensorView() : view_of(constant_one_),
                      view_of(take_prefix(flags, 1)));
      TensorView residual = view_of(residuals_[slice.parameter].get_latest());
      if (!pass.staging.empty()) {
        bucket.stream().copy(residual.get_bytes(), pass.get_work_slice(slice).get_bytes());
        residual = pass.get_work_slice(slice);
      }
      accumulate_jobs.push_back({.inputs = {.dtype = gradient.dtype,
                                            .local = gradient.data,
                                            .scale = static_cast<float>(1 / loss_scale_)},
                                 .previous = residual,
                                 .result = pass.get_work_slice(slice)});
    }
  }
  conversions.enqueue(bucket.get_kernels(), bucket.stream());
  bucket.get_kernels().accumulate(bucket.stream(), std::move(accumulate_jobs));
}

// The iteration starts from the previous right factor. A zero vector in that factor would remain
// zero, so it is replaced with noise that is identical on all ranks.
void PowerSgdHook::compute_left_factors(const PowerSgdPass& pass) {
  std::vector<ops::NormalizeJob> normalize_jobs;
  for (const LowRankMatrix& matrix : pass.layout.matrices) {
    const int first_parameter = matrix.slices[0].parameter;
    const std::string seed =
        fmt::format("{} {}", plan_.model.parameters[first_parameter].name, update_count_);
    normalize_jobs.push_back({.source = right_factors_[first_parameter].get_latest().data(),
                              .destination = pass.matrices[normalize_jobs.size()].right,
                              .length = matrix.column_count,
                              .rank = matrix.rank,
                              .seed = compute_hash(seed) | 1});
  }
  accelerator::Stream& stream = pass.bucket.stream();
  compression_->run(stream, std::move(normalize_jobs));
  compression_->run(stream, create_jobs<ops::MultiplyRowsJob>(pass.matrices));
  pass.bucket.average(view_of(pass.first_message));
  compression_->orthonormalize(stream, pass.matrices);
}

// A non-finite input propagates to its column of the right factor, regardless of the left factor.
void PowerSgdHook::compute_right_factors(const PowerSgdPass& pass) {
  std::vector multiply_jobs = create_jobs<ops::MultiplyColumnsJob>(pass.matrices);
  std::vector<ops::AccumulateJob> accumulate_jobs;
  std::span<float> remaining = pass.strips;
  for (const LowRankMatrix& matrix : pass.layout.matrices) {
    const TensorView strips =
        view_of(take_prefix(remaining, matrix.get_right_numel() * matrix.count_strips()));
    float* right_factor =
        std::exchange(multiply_jobs[accumulate_jobs.size()].right, strips.as<float>());
    accumulate_jobs.push_back(
        {.inputs = {.local = strips.data,
                    .input_count = static_cast<int>(matrix.count_strips()),
                    .received = strips.data,
                    .stride = size_of<float>(matrix.get_right_numel())},
         .result = view_of({right_factor, right_factor + matrix.get_right_numel()})});
  }
  compression_->run(pass.bucket.stream(), std::move(multiply_jobs));
  pass.bucket.get_kernels().accumulate(pass.bucket.stream(), std::move(accumulate_jobs));
  pass.bucket.average(view_of(pass.second_message));
}

void PowerSgdHook::decompress_gradients(const PowerSgdPass& pass) {
  ops::ConversionBatch copies;
  for (std::size_t i = 0; i < pass.uncompressed_tensors.size(); ++i) {
    copies.add(pass.uncompressed_tensors[i],
               pass.get_work_slice(pass.layout.uncompressed_slices[i]));
  }

  std::vector<ops::ReconstructJob> jobs;
  std::vector<std::pair<ConstByteSpan, ByteSpan>> device_to_host_copies;
  std::span<float> staging = pass.staging;
  for (std::size_t m = 0; m < pass.matrices.size(); ++m) {
    const LowRankMatrix& matrix = pass.layout.matrices[m];
    const std::span<float> factor = right_factors_[matrix.slices[0].parameter].begin_write();
    copies.add(view_of({pass.matrices[m].right, factor.size()}), view_of(factor));
    for (const Slice& slice : matrix.slices) {
      std::span<float> residual = residuals_[slice.parameter].begin_write();
      if (!pass.staging.empty()) {
        const std::span<float> host_residual =
            std::exchange(residual, take_prefix(staging, slice.numel));
        device_to_host_copies.emplace_back(std::as_bytes(residual),
                                           std::as_writable_bytes(host_residual));
      }
      const Elements begin = slice.offset - matrix.get_offset();
      jobs.push_back({pass.matrices[m], begin, begin + slice.numel, static_cast<float>(loss_scale_),
                      &pass.has_gradient_flags[jobs.size()], residual.data()});
    }
  }
  accelerator::Stream& stream = pass.bucket.stream();
  copies.enqueue(pass.bucket.get_kernels(), stream);
  compression_->run(stream, std::move(jobs));
  for (const auto& [source, destination] : device_to_host_copies) stream.copy(source, destination);
}

void PowerSgdHook::settle(const Progress& progress) {
  update_count_ = progress.updates;
  loss_scale_ = progress.loss_scale;
  const auto is_applied = [&](const Slice& slice) {
    return !progress.applied.empty() && progress.applied[slice.parameter] != 0;
  };
  for (const LowRankLayout& layout : layouts_) {
    for (const LowRankMatrix& matrix : layout.matrices) {
      for (const Slice& slice : matrix.slices) {
        residuals_[slice.parameter].commit_or_discard(is_applied(slice));
      }
      right_factors_[matrix.slices[0].parameter].commit_or_discard(
          std::ranges::any_of(matrix.slices, is_applied));
    }
  }
}

std::vector<CommHook::State> PowerSgdHook::state() {
  std::vector<State> states;
  for (int p = 0; p < std::ssize(residuals_); ++p) {
    if (!residuals_[p].empty()) {
      states.push_back({p, "residual", residuals_[p].get_committed(), true});
    }
    if (!right_factors_[p].empty()) {
      states.push_back({p, "factor", right_factors_[p].get_committed(), false});
    }
  }
  return states;
}

std::vector<CommHook::State> PowerSgdHook::get_pending_state() {
  std::vector<State> states = state();
  std::erase_if(
      states, [&](const State& entry) { return !find_buffered_state(entry).has_pending_values(); });
  for (State& entry : states) entry.values = find_buffered_state(entry).get_latest();
  return states;
}

std::span<float> PowerSgdHook::create_pending_state(const State& committed_state) {
  return find_buffered_state(committed_state).begin_write();
}

}  // namespace

std::unique_ptr<CommHook> create_power_sgd_hook(const plan::Plan& plan,
                                                accelerator::Accelerator& accelerator,
                                                const ops::cpu::ThreadPool& thread_pool) {
  return std::make_unique<PowerSgdHook>(plan, accelerator, thread_pool);
}

}  // namespace shardline::reducer
