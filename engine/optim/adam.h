#pragma once

#include "engine/offload/pipeline.h"
#include "ops/jobs.h"

// The only code in the engine, besides the kernels, that knows what Adam's state means.
namespace shardline::optim {

// Describes Adam and AdamW to the planner. The default `config` gives the slots of an fp32
// checkpoint.
plan::OptimizerSpec create_adam_spec(const config::Optimizer& config = {});

// Returns the job that updates `slice` of `bucket`. `addresses` are those of the slice, and
// `scalars` has an entry for each parameter of the model.
ops::AdamJob create_adam_job(const plan::Bucket& bucket, const plan::Slice& slice,
                             const offload::BufferAddresses& addresses,
                             const ops::AdamScalars* scalars,
                             const ops::GradNormResult* grad_norm_result);

}  // namespace shardline::optim
