#include "benchmarks/simulated/lower_bound.h"

#include <algorithm>

namespace shardline::benchmarks {
namespace {

using simulator::Seconds;

// Bytes for one bf16 parameter. The state is the master's low 16 bits and two fp32 moments.
constexpr double kWeightBytes = 2;
constexpr double kGradientBytes = 2;
constexpr double kAccumulatorBytes = 4;
constexpr double kStateBytes = 10;
constexpr double kAdamBytes = kGradientBytes + 2 * (kWeightBytes + kStateBytes);
// With the gradient log, averaged over its cycle of 4 steps: 13 read and 5.5 written.
constexpr double kDiskBytes = 18.5;

// Bytes for one parameter of the model.
struct Traffic {
  double host_to_device = 0;
  double device_to_host = 0;
  double device_memory = 0;
  double dram = 0;  // Of the CPU, the link and the disk together.
  double disk = 0;
};

// What the device cache holds. To remain a bound, cached state needs no memory for its gradient.
struct CacheUse {
  double state_fraction = 0;
  double accumulator_fraction = 0;
};

double get_trainable_fraction(const Case& test_case) {
  int trainable_count = 0;
  for (int unit = 0; unit < kUnitCount; ++unit) trainable_count += test_case.is_trainable(unit);
  return static_cast<double>(trainable_count) / kUnitCount;
}

// From the gradient norm until the new weights are on the GPU. The GPU updates `device_fraction` of
// an offloaded state, which it streams from and to RAM together with the gradient.
Traffic get_update_traffic(const Case& test_case, const CacheUse& cache, double device_fraction) {
  const double trainable_fraction = get_trainable_fraction(test_case);
  if (test_case.optimizer == Tier::kDevice) {
    return {.device_memory = trainable_fraction * kAdamBytes};
  }

  const double offloaded_fraction = trainable_fraction * (1 - cache.state_fraction);
  const double on_device = offloaded_fraction * device_fraction;
  const double on_host = offloaded_fraction - on_device;
  const double streamed_bytes =
      kStateBytes + (test_case.parameters == Tier::kDevice ? 0 : kWeightBytes);
  Traffic traffic = {
      .host_to_device = on_host * kWeightBytes + on_device * (streamed_bytes + kGradientBytes),
      .device_to_host = on_device * streamed_bytes,
      .device_memory = (trainable_fraction - on_host) * kAdamBytes,
      .disk = test_case.optimizer == Tier::kNvme ? offloaded_fraction * kDiskBytes : 0};
  traffic.dram =
      on_host * kAdamBytes + traffic.host_to_device + traffic.device_to_host + traffic.disk;
  return traffic;
}

// Adds the gradients, and the offloaded weights that forward and backward read.
Traffic add_micro_batch_traffic(const Case& test_case, const CacheUse& cache, Traffic traffic) {
  const double trainable_fraction = get_trainable_fraction(test_case);
  const int micro_batch_count = test_case.micro_batch_count;
  // The first gradient is stored as it is. Each later one reads and writes the sum, which is in
  // fp32 except before the second and after the last.
  const double sum_bytes =
      micro_batch_count == 1 ? kGradientBytes
                             : 3 * kGradientBytes + 2 * kAccumulatorBytes * (micro_batch_count - 2);
  if (test_case.optimizer == Tier::kDevice) {
    traffic.device_memory += trainable_fraction * sum_bytes;
  } else {
    // A gradient that is summed on the device is downloaded once, or never if its state is cached.
    const double summed_on_device = std::max(cache.accumulator_fraction, cache.state_fraction);
    const double single_download_bytes = (summed_on_device - cache.state_fraction) * kGradientBytes;
    traffic.device_to_host +=
        trainable_fraction *
        ((1 - summed_on_device) * kGradientBytes * micro_batch_count + single_download_bytes);
    traffic.dram +=
        trainable_fraction * ((1 - summed_on_device) * sum_bytes + single_download_bytes);
  }
  if (test_case.parameters != Tier::kDevice) {
    // The update's traffic already has the trainable weights of the first forward.
    const double weight_bytes = (2 * micro_batch_count - trainable_fraction) * kWeightBytes;
    traffic.host_to_device += weight_bytes;
    traffic.dram += weight_bytes;
  }
  return traffic;
}

Seconds get_forward_time(int token_count, const Profile& profile) {
  return Seconds(kForwardFlopCount * token_count / profile.rates.flops_per_second);
}

}  // namespace

Seconds get_compute_time(const Case& test_case, int token_count, const Profile& profile) {
  double flop_count = 0;
  for (int unit = 0; unit < kUnitCount; ++unit) {
    flop_count += kForwardFlopCount + get_backward_flop_count(test_case.is_trainable(unit));
  }
  return Seconds(flop_count / kUnitCount * token_count * test_case.micro_batch_count /
                 profile.rates.flops_per_second);
}

Seconds get_lower_bound(const Case& test_case, int token_count, const Profile& profile,
                        double disk_bytes_per_second) {
  const auto get_transfer_time = [&](const Traffic& traffic) {
    return Seconds(std::max({traffic.host_to_device / profile.rates.link_bytes_per_second,
                             traffic.device_to_host / profile.rates.link_bytes_per_second,
                             traffic.device_memory / profile.rates.device_memory_bytes_per_second,
                             traffic.dram / profile.rates.dram_bytes_per_second,
                             traffic.disk / disk_bytes_per_second}));
  };
  const Seconds compute_time = get_compute_time(test_case, token_count, profile);
  // The update follows the norm, and the first forward ends after it, so only that overlaps it.
  const Seconds serial_time = compute_time - get_forward_time(token_count, profile);

  constexpr int kSplitCount = 1000;
  Seconds min_time = Seconds::max();
  // The cache holds the accumulators first, or only state.
  const double cache_bytes = test_case.cache_bytes_per_parameter;
  const double accumulator_bytes = std::min(cache_bytes, kAccumulatorBytes);
  for (const CacheUse cache :
       {CacheUse{std::min(1.0, cache_bytes / kStateBytes)},
        CacheUse{std::min(1.0, (cache_bytes - accumulator_bytes) / kStateBytes),
                 accumulator_bytes / kAccumulatorBytes}}) {
    for (int split = 0; split <= kSplitCount; ++split) {
      const Traffic update =
          get_update_traffic(test_case, cache, static_cast<double>(split) / kSplitCount);
      const Seconds total_time =
          get_transfer_time(add_micro_batch_traffic(test_case, cache, update));
      min_time = std::min(
          min_time, std::max({compute_time, total_time, serial_time + get_transfer_time(update)}));
    }
  }
  return min_time;
}

}  // namespace shardline::benchmarks
