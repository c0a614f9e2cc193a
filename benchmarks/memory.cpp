#include <algorithm>
#include <memory>

#include <fmt/core.h>
#include <tbb/parallel_for.h>

#include "accelerator/cpu/memory.h"
#include "base/host.h"
#include "benchmarks/limits.h"
#include "ops/cpu/simd.h"
#include "ops/cpu/thread_pool.h"

namespace shardline::benchmarks {
namespace {

using accelerator::Buffer;

// The byte 0x3c repeated is a normal value in every dtype.
Buffer allocate_filled(Bytes size) {
  Buffer buffer = accelerator::cpu::map_memory(size, kDiskAlignment);
  std::ranges::fill(buffer.get_bytes(), std::byte{0x3c});
  return buffer;
}

// Increments `kStreamCount` interleaved ranges of `numel` values, `stride` apart, with the widest
// vectors that the CPU supports.
template <int kStreamCount>
#if defined(__x86_64__) && !defined(__clang__)
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
void increment_values(std::uint32_t* values, Elements numel, Elements stride) {
  constexpr Elements kLineNumel = 16;
  for (Elements i = 0; i < numel; i += kLineNumel) {
    for (int stream = 0; stream < kStreamCount; ++stream) {
      for (Elements j = 0; j < kLineNumel; ++j) ++values[stream * stride + i + j];
    }
  }
}

template <int kStreamCount>
Case make_read_modify_write_case(const std::shared_ptr<Buffer>& buffer) {
  const auto run_case = [buffer] {
    constexpr Elements kChunkNumel = 1 << 16;
    const std::span values = buffer->as<std::uint32_t>();
    const Elements stride = std::ssize(values) / kStreamCount;
    tbb::parallel_for(Elements{0}, stride / kChunkNumel, [&](Elements chunk) {
      increment_values<kStreamCount>(&values[chunk * kChunkNumel], kChunkNumel, stride);
    });
    return buffer->size() * 2;
  };
  return {fmt::format("read-modify-write, {} streams", kStreamCount), run_case};
}

Case make_adam_case(DType dtype) {
  struct State {
    ops::cpu::ThreadPool thread_pool{get_cpus_per_rank(1)};
    Buffer weight, gradient, master, exp_avg, exp_avg_sq;
    ops::AdamScalars scalars = ops::compute_adam_scalars({1e-4, 0.9, 0.999, 1e-8, 0.01, true}, 10);
    ops::GradNormResult grad_norm_result = {.gradient_scale = 0.5F};
  };
  const auto state = std::make_shared<State>();
  state->weight = allocate_filled(get_size_in_bytes(kParameterCount, dtype));
  state->gradient = allocate_filled(get_size_in_bytes(kParameterCount, dtype));
  state->master = allocate_filled(ops::get_master_size(kParameterCount, dtype));
  state->exp_avg = allocate_filled(size_of<float>(kParameterCount));
  state->exp_avg_sq = allocate_filled(size_of<float>(kParameterCount));

  const auto run_case = [state, dtype] {
    const ops::AdamJob job = {{state->weight.get_bytes().data(), kParameterCount, dtype},
                              state->gradient.get_bytes().data(),
                              state->master.get_bytes().data(),
                              state->exp_avg.as<float>().data(),
                              state->exp_avg_sq.as<float>().data(),
                              &state->scalars,
                              &state->grad_norm_result};
    state->thread_pool.run(std::span(&job, 1));
    return state->gradient.size() + (state->weight.size() + state->master.size() +
                                     state->exp_avg.size() + state->exp_avg_sq.size()) *
                                        2;
  };
  return {fmt::format("AdamW, {}, {} on {} threads", to_string(dtype), ops::cpu::get_simd_target(),
                      state->thread_pool.get_thread_count()),
          run_case};
}

}  // namespace

Comparison make_memory_comparison() {
  const auto buffer =
      std::make_shared<Buffer>(allocate_filled(size_of<float>(kParameterCount * 3)));
  return {{make_read_modify_write_case<1>(buffer), make_read_modify_write_case<2>(buffer),
           make_read_modify_write_case<4>(buffer)},
          {make_adam_case(DType::kBFloat16), make_adam_case(DType::kFloat16),
           make_adam_case(DType::kFloat32)}};
}

}  // namespace shardline::benchmarks
