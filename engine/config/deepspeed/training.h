#pragma once

#include "engine/config/deepspeed/document.h"
#include "engine/config/parsed_config.h"

// Readers for the blocks that affect numerics. Each sets its members of `config`, and requires
// `config.deepspeed` to be set.
namespace shardline::config::deepspeed {

// Requires `config.zero.stage` to be set. With `treats_absent_as_auto`, an absent fp16 or bf16
// block is equivalent to "auto".
void read_precision(Document& document, ParsedConfig& config, bool treats_absent_as_auto);

// With `auto_defaults_to_one`, "auto" resolves to 1 if the trainer supplies no max_grad_norm.
void read_gradient_clipping(Document& document, ParsedConfig& config, bool auto_defaults_to_one);

void read_optimizer(Document& document, ParsedConfig& config);

// Must be called after read_optimizer().
void read_scheduler(Document& document, ParsedConfig& config);

}  // namespace shardline::config::deepspeed
