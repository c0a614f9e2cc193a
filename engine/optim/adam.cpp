#include "engine/optim/adam.h"

namespace shardline::optim {

using plan::BufferKind;

plan::OptimizerSpec create_adam_spec(const config::Optimizer& config) {
  const bool is_quantized = config.moments == config::Moments::kInt8;
  // Coupled weight decay adds the weight to the gradient, and the log does not contain the weight.
  const bool has_coupled_decay =
      config.type == config::OptimizerType::kAdam && config.defaults.weight_decay != 0;
  return {.name = config.type == config::OptimizerType::kAdam ? "adam" : "adamw",
          .state_slots = {{"exp_avg", ops::Moment::kFirst, is_quantized},
                          {"exp_avg_sq", ops::Moment::kSecond, is_quantized}},
          .supports_gradient_log = !is_quantized && !has_coupled_decay};
}

ops::AdamJob create_adam_job(const plan::Bucket& bucket, const plan::Slice& slice,
                             const offload::BufferAddresses& addresses,
                             const ops::AdamScalars* scalars,
                             const ops::GradNormResult* grad_norm_result) {
  ops::AdamJob job = {.weight = {addresses[BufferKind::kWeight], slice.numel, bucket.dtype},
                      .gradient = addresses[BufferKind::kGradient],
                      .master = addresses[BufferKind::kMaster],
                      .scalars = scalars + slice.parameter,
                      .grad_norm_result = grad_norm_result};
  if (bucket.state_slots[0].is_quantized) {
    job.quantized_exp_avg = reinterpret_cast<ops::MomentBlock*>(addresses[BufferKind::kState0]);
    job.quantized_exp_avg_sq = reinterpret_cast<ops::MomentBlock*>(addresses[BufferKind::kState1]);
  } else {
    job.exp_avg = reinterpret_cast<float*>(addresses[BufferKind::kState0]);
    job.exp_avg_sq = reinterpret_cast<float*>(addresses[BufferKind::kState1]);
  }
  return job;
}

}  // namespace shardline::optim
