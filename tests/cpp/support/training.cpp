#include "tests/cpp/support/training.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "accelerator/cuda/accelerator.h"
#include "base/scalar.h"
#include "engine/plan/plan.h"
#include "engine/runtime/binding_services.h"

namespace shardline::tests {
namespace {

Elements get_numel(const Parameter& parameter) {
  return plan::compute_numel(parameter.shape);
}

float round_to_dtype(double value, DType dtype) {
  const auto fp32_value = static_cast<float>(value);
  if (dtype == DType::kBFloat16) return bf16_to_float(float_to_bf16(fp32_value));
  return dtype == DType::kFloat16 ? fp16_to_float(float_to_fp16(fp32_value)) : fp32_value;
}

std::shared_ptr<accelerator::Accelerator> clone_accelerator(
    const accelerator::Accelerator& original) {
  const auto* gpu = dynamic_cast<const accelerator::cuda::Accelerator*>(&original);
  return make_device(std::string(original.get_name()), gpu != nullptr ? gpu->get_device_index() : 0)
      .accelerator;
}

struct ReferenceParameter {
  DType dtype;
  std::vector<double> master, exp_avg, exp_avg_sq;
  Values gradient;
  std::int64_t step_count = 0;

  void apply_adamw(const Hyperparameters& hyperparameters, double clip_coefficient) {
    const auto step = static_cast<double>(++step_count);
    for (std::size_t i = 0; i < master.size(); ++i) {
      const double clipped_gradient = gradient[i] * clip_coefficient;
      exp_avg[i] =
          hyperparameters.betas[0] * exp_avg[i] + (1 - hyperparameters.betas[0]) * clipped_gradient;
      exp_avg_sq[i] = hyperparameters.betas[1] * exp_avg_sq[i] +
                      (1 - hyperparameters.betas[1]) * clipped_gradient * clipped_gradient;
      const double corrected_exp_avg = exp_avg[i] / (1 - std::pow(hyperparameters.betas[0], step));
      const double denominator =
          std::sqrt(exp_avg_sq[i] / (1 - std::pow(hyperparameters.betas[1], step)));
      master[i] -= hyperparameters.lr * (hyperparameters.weight_decay * master[i] +
                                         corrected_exp_avg / (denominator + hyperparameters.eps));
    }
  }
};

}  // namespace

float Workload::get_initial_value(int parameter, Elements index) const {
  return round_to_dtype(std::sin(parameter + 0.37 * static_cast<double>(index)),
                        model.parameters[parameter].dtype);
}

bool Workload::is_parameter_used(int parameter, int step, int rank) const {
  return model.parameters[parameter].group && !(parameter == 1 && step == 1) &&
         !(parameter == 2 && rank == 0);
}

float Workload::compute_gradient(float weight, Elements index, int step, int micro_batch,
                                 int rank) const {
  const auto phase = static_cast<float>(index % 89 + 3 * step + 5 * micro_batch + 7 * rank);
  return 1 + 0.5F * std::cos(phase) + 0.25F * weight;
}

Workload make_workload(DType dtype) {
  return {{{{"embedding", {70, 129}, dtype, 0},
            {"a.weight", {1500}, dtype, 1},
            {"a.bias", {5}, dtype, 1},
            {"b.frozen", {700}, dtype, 2, std::nullopt},
            {"b.empty", {0, 3}, dtype, 2},
            {"b.norm", {11}, DType::kFloat32, 2},
            {"b.weight", {2, 300}, dtype, 2},
            {"c.weight", {1400}, dtype, 3},
            {"scale", {}, dtype, 0}},
           {"root", "a", "b", "c"}}};
}

TrainingResult compute_reference_result(const Workload& workload, const Config& config,
                                        int world_size) {
  std::vector<ReferenceParameter> states;
  for (int parameter = 0; parameter < std::ssize(workload.model.parameters); ++parameter) {
    const std::vector<double> zeros(get_numel(workload.model.parameters[parameter]));
    states.push_back(
        {workload.model.parameters[parameter].dtype, zeros, zeros, zeros, Values(zeros.size())});
    for (Elements i = 0; i < std::ssize(zeros); ++i) {
      states[parameter].master[i] = workload.get_initial_value(parameter, i);
    }
  }

  TrainingResult result;
  for (int step = 0; step < std::ssize(workload.backward_counts); ++step) {
    double square_sum = 0;
    std::vector<bool> has_gradient(states.size());
    for (int parameter = 0; parameter < std::ssize(states); ++parameter) {
      std::vector<double> sum(states[parameter].master.size());
      for (int contribution = 0; contribution < workload.backward_counts[step] * world_size;
           ++contribution) {
        if (!workload.is_parameter_used(parameter, step, contribution % world_size)) continue;
        has_gradient[parameter] = true;
        for (Elements i = 0; i < std::ssize(sum); ++i) {
          const float weight = round_to_dtype(states[parameter].master[i], states[parameter].dtype);
          sum[i] +=
              round_to_dtype(workload.compute_gradient(weight, i, step, contribution / world_size,
                                                       contribution % world_size),
                             states[parameter].dtype);
        }
      }
      for (std::size_t i = 0; i < sum.size(); ++i) {
        states[parameter].gradient[i] =
            round_to_dtype(sum[i] / world_size, states[parameter].dtype);
        square_sum += std::pow(states[parameter].gradient[i], 2);
      }
    }
    result.grad_norms.push_back(std::sqrt(square_sum));
    const double clip_coefficient =
        std::min(1.0, config.max_grad_norm.value_or(INFINITY) / (result.grad_norms.back() + 1e-6));
    for (std::size_t parameter = 0; parameter < states.size(); ++parameter) {
      if (has_gradient[parameter]) {
        states[parameter].apply_adamw(config.optimizer.defaults, clip_coefficient);
      }
    }
  }

  for (std::size_t parameter = 0; parameter < states.size(); ++parameter) {
    Values& weight = result.weights.emplace_back();
    for (const double master : states[parameter].master) {
      weight.push_back(round_to_dtype(master, states[parameter].dtype));
    }
    if (!workload.model.parameters[parameter].group) continue;
    result.gradients.push_back(states[parameter].gradient);
    result.masters.emplace_back(states[parameter].master.begin(), states[parameter].master.end());
    result.exp_avgs.emplace_back(states[parameter].exp_avg.begin(),
                                 states[parameter].exp_avg.end());
    result.exp_avg_sqs.emplace_back(states[parameter].exp_avg_sq.begin(),
                                    states[parameter].exp_avg_sq.end());
    result.step_counts.push_back(states[parameter].step_count);
  }
  return result;
}

Trainer::Trainer(Workload workload, const Config& config, Resources resources)
    : workload_(std::move(workload)),
      accelerator_(clone_accelerator(*resources.accelerator)),
      deferred_buffers_(new std::vector<accelerator::Buffer>,
                        [accelerator = accelerator_](auto* buffers) {
                          accelerator->get_current_stream().synchronize_noexcept();
                          delete buffers;
                        }),
      engine_(workload_.model, config, std::move(resources)) {
  for (int unit = 0; unit < std::ssize(workload_.model.units); ++unit) {
    std::vector<Gradient> tensors;
    std::vector<ConstTensorView> views;
    for (const int parameter : get_unit_parameters(unit)) {
      // The engine must use only rank 0's values, or for Spread::kLocal those of the first replica.
      // The other ranks pass NaN.
      Values values(get_numel(workload_.model.parameters[parameter]), NAN);
      const bool is_local = workload_.model.parameters[parameter].spread == Spread::kLocal;
      const int source_rank_count =
          is_local
              ? runtime::get_group_info(engine_, comm::ProcessGroupKind::kExpertParallel).world_size
              : 1;
      for (Elements i = 0; engine_.rank() < source_rank_count && i < std::ssize(values); ++i) {
        values[i] = workload_.get_initial_value(parameter, engine_.rank() * std::ssize(values) + i);
      }
      const DType dtype = workload_.model.parameters[parameter].dtype;
      views.push_back(tensors.emplace_back(to_device(values, dtype)).values);
    }
    engine_.initialize(unit, views);
  }
}

void Trainer::read_unit_on_device(int unit) {
  for (const int parameter : get_unit_parameters(unit)) {
    const ByteSpan weight = engine_.weight(parameter).values.get_bytes();
    const auto& copy =
        deferred_buffers_->emplace_back(accelerator_->allocate(Bytes(std::ssize(weight))));
    accelerator_->get_current_stream().copy(weight, copy.get_bytes());
  }
}

void Trainer::forward() {
  engine_.acquire(0, Purpose::kForward);
  for (int unit = 1; unit < std::ssize(workload_.model.units); ++unit) {
    engine_.acquire(unit, Purpose::kForward);
    read_unit_on_device(unit);
    engine_.release(unit);
  }
  read_unit_on_device(0);
  engine_.release(0);
}

void Trainer::backward(int step, int micro_batch) {
  for (int unit = static_cast<int>(workload_.model.units.size()); unit-- > 0;) {
    engine_.acquire(unit, Purpose::kBackward);
    std::vector<int> parameters = get_unit_parameters(unit);
    if (engine_.rank() % 2 == 0) std::ranges::reverse(parameters);
    for (const int parameter : parameters) {
      if (!workload_.is_parameter_used(parameter, step, engine_.rank())) continue;
      Values values = read_weight(parameter);
      const auto scale = static_cast<float>(engine_.loss_scale());
      for (Elements i = 0; i < std::ssize(values); ++i) {
        values[i] =
            workload_.compute_gradient(values[i], i, step, micro_batch, engine_.rank()) * scale;
      }
      engine_.add_gradient(parameter,
                           to_device(values, workload_.model.parameters[parameter].dtype));
    }
    read_unit_on_device(unit);
    engine_.release(unit);
  }
  engine_.end_backward();
}

TrainingResult Trainer::run() {
  const std::vector<Parameter>& parameters = workload_.model.parameters;
  const int step_count = static_cast<int>(workload_.backward_counts.size());
  TrainingResult result;
  std::vector<StepReport> reports;
  for (int step = 0; step < step_count; ++step) {
    for (int micro_batch = 0; micro_batch < workload_.backward_counts[step]; ++micro_batch) {
      engine_.set_sync(micro_batch + 1 == workload_.backward_counts[step]);
      forward();
      backward(step, micro_batch);
    }
    for (int parameter = 0; step + 1 == step_count && parameter < std::ssize(parameters);
         ++parameter) {
      if (!parameters[parameter].group) continue;
      engine_.full_grad(parameter, result.gradients.emplace_back(get_numel(parameters[parameter])));
    }
    reports.push_back(engine_.step());
  }
  for (const StepReport& report : reports) result.grad_norms.push_back(report.grad_norm());

  for (int parameter = 0; parameter < std::ssize(parameters); ++parameter) {
    engine_.acquire(parameters[parameter].unit, Purpose::kAccess);
    const std::size_t numel = result.weights.emplace_back(read_weight(parameter)).size();
    engine_.release(parameters[parameter].unit);
    if (!parameters[parameter].group) continue;
    result.step_counts.push_back(engine_.full_state(
        parameter, {result.masters.emplace_back(numel), result.exp_avgs.emplace_back(numel),
                    result.exp_avg_sqs.emplace_back(numel)}));
  }
  return result;
}

Values Trainer::read_weight(const Weight& weight) {
  const TensorView view = weight.values;
  const accelerator::Buffer pinned =
      accelerator_->allocate_pinned(get_size_in_bytes(view.numel, view.dtype), kDiskAlignment);
  accelerator_->get_current_stream().copy(view.get_bytes(), pinned.get_bytes());
  accelerator_->get_current_stream().synchronize();
  if (view.dtype == DType::kFloat32) return {pinned.as<float>().begin(), pinned.as<float>().end()};
  Values values(view.numel);
  std::ranges::transform(pinned.as<std::uint16_t>(), values.begin(),
                         view.dtype == DType::kBFloat16 ? bf16_to_float : fp16_to_float);
  return values;
}

void Trainer::write_weight(const Weight& weight, const Values& values) {
  const TensorView view = weight.values;
  const Gradient source = to_device(values, view.dtype);
  accelerator_->get_current_stream().copy(source.values.get_bytes(), view.get_bytes());
}

// Emulates a caching allocator: the result is valid only in the order of the current stream, which
// overwrites it after the last reference is dropped.
Gradient Trainer::to_device(const Values& values, DType dtype) {
  struct Tensor {
    std::shared_ptr<accelerator::Accelerator> accelerator;
    std::shared_ptr<std::vector<accelerator::Buffer>> deferred_buffers;
    accelerator::Buffer pinned, device;

    ~Tensor() {  // NOLINT(bugprone-exception-escape)
      accelerator->get_current_stream().fill_zero(device.get_bytes());
      deferred_buffers->push_back(std::move(pinned));
      deferred_buffers->push_back(std::move(device));
    }
  };
  const Bytes size = get_size_in_bytes(std::ssize(values), dtype);
  const std::shared_ptr<Tensor> tensor(new Tensor{
      accelerator_, deferred_buffers_, accelerator_->allocate_pinned(size, kDiskAlignment),
      accelerator_->allocate(size)});
  if (dtype == DType::kFloat32) {
    std::ranges::copy(values, tensor->pinned.as<float>().begin());
  } else {
    std::ranges::transform(values, tensor->pinned.as<std::uint16_t>().begin(),
                           dtype == DType::kBFloat16 ? float_to_bf16 : float_to_fp16);
  }
  accelerator_->get_current_stream().copy(tensor->pinned.get_bytes(), tensor->device.get_bytes());
  return {{tensor->device.get_bytes().data(), std::ssize(values), dtype}, tensor};
}

std::vector<int> Trainer::get_unit_parameters(int unit) const {
  std::vector<int> parameters;
  for (int parameter = 0; parameter < std::ssize(workload_.model.parameters); ++parameter) {
    if (workload_.model.parameters[parameter].unit == unit) parameters.push_back(parameter);
  }
  return parameters;
}

}  // namespace shardline::tests
