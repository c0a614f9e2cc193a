#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/bytes.h"
#include "base/dtype.h"
#include "base/tier.h"

// The typed form of a YAML config. Members are named after its keys, which docs/configuration.md
// describes.
//
// Ownership: the structs are plain values. No function retains a reference to its arguments.
// Threads:   any thread may call the functions. None is a collective.
namespace shardline::config {

struct Zero {
  int stage = 2;
  std::vector<std::string> units;  // Module classes or name patterns, for the Python layer.
};

// The optimizer settings of one parameter group. They may change between steps.
struct Hyperparameters {
  double lr = 1e-3;
  std::array<double, 2> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0.01;  // A file that selects `adam` defaults to 0, as in PyTorch.
};

enum class OptimizerType : std::uint8_t { kAdamW, kAdam };

// The storage format of Adam's exp_avg and exp_avg_sq.
enum class Moments : std::uint8_t { kFloat32, kInt8 };

struct Optimizer {
  OptimizerType type = OptimizerType::kAdamW;
  Hyperparameters defaults;  // For parameter groups that do not set their own.
  Moments moments = Moments::kFloat32;
};

// The keys under `optimizer` that set hyperparameters. The others select only the storage format.
inline constexpr std::array<std::string_view, 5> kOptimizerKeys = {"type", "lr", "betas", "eps",
                                                                   "weight_decay"};

enum class ScheduleType : std::uint8_t { kConstant, kLinear, kCosine };

enum class WarmupShape : std::uint8_t { kLinear, kLog };

// The library whose step indexing the learning rate schedule reproduces.
enum class Convention : std::uint8_t { kTransformers, kDeepSpeed };

struct Schedule {
  ScheduleType type = ScheduleType::kConstant;
  std::int64_t warmup_steps = 0;
  std::int64_t total_steps = 0;  // Includes warm-up. Required for kLinear and kCosine.
  double min_lr_ratio = 0;       // The final learning rate, as a fraction of lr.
  double warmup_min_ratio = 0;   // The initial learning rate, as a fraction of lr.
  WarmupShape warmup_shape = WarmupShape::kLinear;
  Convention convention = Convention::kTransformers;
};

// kAuto is kDynamic if a trainable parameter is fp16, and kNone otherwise.
enum class LossScaleType : std::uint8_t { kAuto, kDynamic, kFixed, kNone };

struct LossScale {
  // The mutable state of the loss scaler.
  struct State {
    double scale = 1;
    std::int64_t steps_since_overflow = 0;
    std::int64_t overflow_count = 0;  // The overflows counted toward `hysteresis`.
  };

  LossScaleType type = LossScaleType::kAuto;
  double initial = 65536;
  // The number of consecutive steps without overflow after which the scale is doubled.
  std::int64_t growth_interval = 1000;
  double minimum = 1;  // The lower bound for halving the scale on overflow.
  // The number of steps without overflow before the first growth interval starts.
  std::int64_t growth_delay = 0;
  // The number of overflows since the last doubling at which the scale starts to be halved.
  int hysteresis = 1;
  // Whether every step without overflow resets the count for `hysteresis`.
  bool consecutive_hysteresis = false;
  // Whether it is an error if the scale must be halved when it is already at `minimum`.
  bool stop_at_minimum = false;

  bool operator==(const LossScale&) const = default;
};

// A size, or a fraction of the available memory.
struct MemoryBudget {
  MemoryBudget(Bytes bytes = {}) : size(bytes) {}

  Bytes size;
  std::optional<double> fraction;  // If it is set, `size` is ignored.

  Bytes get_size(Bytes available_size) const {
    return fraction ? Bytes(static_cast<std::int64_t>(*fraction * available_size.value())) : size;
  }
  bool operator==(const MemoryBudget&) const = default;
};

struct Offload {
  Tier optimizer = Tier::kDevice;            // Of the gradients, the masters and the state slots.
  Tier parameters = Tier::kDevice;           // Of the weights' shards, at stage 3.
  std::vector<std::filesystem::path> paths;  // Directories for swap files.
  // The RAM budget. NVMe buffers that fit are promoted to RAM: without it, only gradients.
  std::optional<MemoryBudget> host_memory;
  // The size of a cache of offloaded buffers in device memory. See Engine::set_device_memory().
  std::optional<MemoryBudget> device_memory;
  // The fraction of the optimizer state in RAM that a GPU updates. The default follows measured
  // rates.
  std::optional<double> device_update_fraction;
  IoBackendKind io = IoBackendKind::kAuto;
  bool overlap = true;
  bool gradient_log = true;
  bool pin_memory = true;

  bool uses_tier(Tier tier) const { return optimizer == tier || parameters == tier; }
};

enum class HookType : std::uint8_t {
  kAllReduce,  // An all-to-all and a local fp32 sum. At stages 1 to 3 it is a reduce-scatter.
  kNoop,
  kFloat16,
  kBFloat16,
  kPowerSgd,
  kBatchedPowerSgd,
  kInt8PerTensor,
  kInt8PerChannel,
};

struct Hook {
  HookType type = HookType::kAllReduce;
  // The remaining members apply only if is_low_rank().
  int rank = 4;
  std::int64_t start_step = 10;  // The number of initial updates without compression.
  double min_compression_rate = 2;
  bool error_feedback = true;
  bool warm_start = true;

  bool is_low_rank() const {
    return type == HookType::kPowerSgd || type == HookType::kBatchedPowerSgd;
  }
};

struct Reducer {
  Bytes bucket_size = kMiB * 32;
  Hook hook;
};

struct Experts {
  int parallel_size = 1;
  std::vector<std::string> local_parameters;  // Name patterns, for the Python layer.
};

// kAuto uses the accelerator that is passed to the engine. Python passes a GPU if one is available.
enum class Device : std::uint8_t { kAuto, kCpu, kCuda };

struct Config {
  Device device = Device::kAuto;
  std::optional<DType> precision;  // Empty means `auto`: parameters keep their dtypes.
  // Name patterns of the parameters that `precision` does not cast, for the Python layer.
  std::vector<std::string> keep_in_fp32_modules;
  Zero zero;
  Optimizer optimizer;
  Schedule schedule;
  std::optional<double> max_grad_norm;  // Empty disables gradient clipping.
  LossScale loss_scale;
  Offload offload;
  Reducer reducer;
  Experts experts;
  bool graphs = false;
  std::optional<std::filesystem::path> trace;
  std::optional<int> threads;  // Empty means `auto`: this rank's share of the CPUs.
  std::chrono::milliseconds timeout = std::chrono::seconds(600);
};

// Reads and validates `file`, which is YAML or JSON in the native, DeepSpeed or accelerate format.
// Throws ConfigError if it is unreadable or invalid. The message names the file, the line, the key
// and the remedy.
Config load(const std::filesystem::path& file);

// Serializes `config` to native YAML, from which load() restores the same values. Most keys that
// have their default value are omitted.
std::string to_yaml(const Config& config);

// Throws ConfigError if `config` violates a constraint. Use it for a config that was built in code;
// load() applies the same constraints.
void validate(const Config& config);
// Throws ConfigError if `values` violates a constraint. `owner` is the prefix of the message, for
// example "parameter group 1".
void validate(const Hyperparameters& values, std::string_view owner);

// Return the name of the value in YAML. The string has static storage duration.
std::string_view to_string(IoBackendKind backend);
std::string_view to_string(Device device);

}  // namespace shardline::config
