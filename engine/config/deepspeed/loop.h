#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/dtype.h"

// The values exchanged between a DeepSpeed config and the training loop that drives the engine.
namespace shardline::config::deepspeed {

// The settings of the training loop, which resolve "auto". A member is required only if the file
// uses "auto" for it.
struct TrainerValues {
  std::optional<std::int64_t> micro_batch;
  std::optional<std::int64_t> accumulation;
  std::optional<DType> precision;
  std::optional<double> max_grad_norm;  // 0 disables clipping.
  std::optional<double> lr;
  std::optional<std::array<double, 2>> betas;
  std::optional<double> eps;
  std::optional<double> weight_decay;
  std::optional<std::int64_t> warmup_steps;
  std::optional<std::int64_t> total_steps;

  // Whether the training loop uses these values. If so, a different literal in the file is an
  // error, and they supply a batch size or a precision that the file omits.
  bool binding = true;
  // Whether the training loop supplies an optimizer or a scheduler, so that its block is ignored.
  bool replaces_optimizer = false;
  bool replaces_scheduler = false;
};

// total = micro x accumulation x world size.
struct Batch {
  std::int64_t total = 0;
  std::int64_t micro = 0;
  std::int64_t accumulation = 0;
};

// How a schedule with absolute learning rates constrains the lr of each parameter group.
enum class GroupRates : std::uint8_t {
  kFree,       // Each group keeps its lr.
  kReplaced,   // Every group uses optimizer.lr.
  kMustMatch,  // The schedule is correct only for groups whose lr equals optimizer.lr.
};

// The settings that the training loop must apply. The engine does not read them.
struct LoopSettings {
  std::string origin;
  Batch explicit_batch;               // A member is 0 if neither the file nor the trainer sets it.
  std::string unresolved_auto_error;  // The error message if a batch key is an unresolved "auto".
  GroupRates group_rates = GroupRates::kFree;
  bool casts_inputs = false;  // fp16.auto_cast
  bool gathers_on_save = false;
  bool drops_last = false;
  // Messages to print once, about the keys that were superseded, ignored or defaulted.
  std::vector<std::string> notes;

  // Derives the members that `explicit_batch` omits. Throws ConfigError if it is underdetermined or
  // inconsistent, and UsageError if `world_size` is less than 1.
  Batch batch(int world_size) const;
};

}  // namespace shardline::config::deepspeed
