#include <algorithm>
#include <memory>
#include <random>

#include "accelerator/cpu/memory.h"
#include "base/scalar.h"
#include "benchmarks/limits.h"
#include "comm/gloo/group.h"
#include "engine/engine.h"
#include "engine/swap/io_backend.h"
#include "engine/swap/swap_file.h"

namespace shardline::benchmarks {
namespace {

using swap::Direction;
using swap::IoOperation;

// Reads all of `file` and writes it back, from one thread and without computation.
Case make_rewrite_case(const std::shared_ptr<swap::SwapFile>& file, Bytes request_size,
                       int queue_depth) {
  const std::shared_ptr backend = swap::create_backend(IoBackendKind::kAuto);
  const auto memory = std::make_shared<accelerator::Buffer>(
      accelerator::cpu::map_pinned_memory(request_size * queue_depth, kDiskAlignment));

  const auto run_case = [=] {
    std::vector<IoOperation> operations(queue_depth);
    std::vector<IoOperation*> new_operations;
    Bytes next_offset;
    for (int i = 0; i < queue_depth; ++i, next_offset += request_size) {
      operations[i] = {Direction::kRead, file->get_descriptor(), next_offset,
                       subspan(memory->get_bytes(), next_offset, request_size)};
      new_operations.push_back(&operations[i]);
    }
    for (int in_flight_count = queue_depth; in_flight_count > 0;) {
      for (IoOperation* completed : backend->submit_and_wait(std::exchange(new_operations, {}))) {
        SHARDLINE_CHECK(completed->result == request_size.value());
        const bool was_read = completed->direction == Direction::kRead;
        completed->direction = was_read ? Direction::kWrite : Direction::kRead;
        if (!was_read) completed->offset = std::exchange(next_offset, next_offset + request_size);
        completed->offset < file->size() ? new_operations.push_back(completed)
                                         : void(--in_flight_count);
      }
    }
    return file->size() * 2;
  };
  return {fmt::format("rewrite, {} x {} in flight", queue_depth, to_string(request_size)),
          run_case};
}

// Full steps of a bf16 model with clipping, through the public API.
Case make_step_case(const std::filesystem::path& directory) {
  constexpr int kUnitCount = 16;
  constexpr Elements kUnitNumel = kParameterCount / kUnitCount;
  Model model = {.units = {}};
  for (int unit = 0; unit < kUnitCount; ++unit) {
    model.units.push_back(fmt::format("block.{}", unit));
    model.parameters.push_back({model.units.back(), {kUnitNumel}, DType::kBFloat16, unit});
  }
  const auto engine = std::make_shared<Engine>(
      model,
      Config{.max_grad_norm = 1.0, .offload = {.optimizer = Tier::kNvme, .paths = {directory}}},
      Resources{.group = comm::create_single_rank_group()});

  const auto values = std::make_shared<std::vector<std::uint16_t>>(kUnitNumel);
  std::minstd_rand generator(1);
  std::ranges::generate(
      *values, [&] { return float_to_bf16(std::normal_distribution(0.F, 0.02F)(generator)); });
  const ConstTensorView view = {std::as_bytes(std::span(*values)).data(), kUnitNumel,
                                DType::kBFloat16};
  for (int unit = 0; unit < kUnitCount; ++unit) engine->initialize(unit, {&view, 1});

  const auto run_backward = [engine, values, view] {
    for (int parameter = kUnitCount; parameter-- > 0;) {
      engine->add_gradient(parameter, {view, values});
    }
    engine->end_backward();
  };
  const auto run_case = [engine] {
    const Stats before = engine->stats();
    SHARDLINE_CHECK(!engine->step().skipped());
    engine->synchronize();
    const Stats after = engine->stats();
    return after.disk_read + after.disk_written - before.disk_read - before.disk_written;
  };
  return {fmt::format("step + synchronize, bf16, {}",
                      config::to_string(engine->stats().io.value_or(IoBackendKind::kAuto))),
          run_case, run_backward};
}

}  // namespace

Comparison make_offload_comparison(const std::filesystem::path& directory) {
  const auto file = std::make_shared<swap::SwapFile>(directory, Bytes(kParameterCount * 10));
  return {{make_rewrite_case(file, kMiB, 8), make_rewrite_case(file, kMiB, 32),
           make_rewrite_case(file, kKiB * 2560, 2), make_rewrite_case(file, kKiB * 2560, 4),
           make_rewrite_case(file, kMiB * 4, 16)},
          {make_step_case(directory)}};
}

}  // namespace shardline::benchmarks
