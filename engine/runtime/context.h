#pragma once

#include <unistd.h>

#include <functional>
#include <string>

#include "comm/device_mesh.h"
#include "engine/engine.h"
#include "engine/offload/tile_store.h"
#include "ops/cpu/thread_pool.h"

namespace shardline::runtime {

// Which calls an engine accepts.
enum class EngineState : std::uint8_t {
  kIdle,
  // From the first add_gradient() of a backward pass until end_backward() or abort_backward().
  kInBackward,
  // The gradients are incomplete. discard_gradients() or load() returns to kIdle.
  kBackwardAborted,
  // A load has overwritten part of the state. Only a full load() is accepted.
  kLoadFailed,
  // Terminal. Every call throws.
  kFailed,
};

// The resources that all parts of an Engine or a DataParallel share, and its EngineState.
// Construction is a collective, which verifies that all ranks have the same model and config.
class RuntimeContext {
 public:
  RuntimeContext(Model model, Config engine_config, const Resources& resources);
  RuntimeContext(const RuntimeContext&) = delete;
  RuntimeContext& operator=(const RuntimeContext&) = delete;

  // Runs `body` as a public call. It throws without calling `body` in kLoadFailed and kFailed. Any
  // exception other than UsageError and CheckpointError leads to kFailed, and aborts the
  // collectives of the other ranks.
  template <class Body>
  auto run_or_abort(const Body& body) {
    check_not_failed();
    try {
      check_state_is_valid();
      return body();
    } catch (const UsageError&) {
      throw;
    } catch (const CheckpointError&) {
      throw;
    } catch (const std::exception& error) {
      abort_with_error(error);
      throw;
    }
  }

  EngineState get_state() const { return state_; }
  // Does nothing in kFailed.
  void set_state(EngineState state) {
    if (state_ != EngineState::kFailed) state_ = state;
  }
  // Throws UsageError, which names `call`, in kInBackward.
  void check_not_in_backward(std::string_view call) const;
  // Throws UsageError in kBackwardAborted.
  void check_gradients_complete() const;

  // Includes `tile_store` in the error check of run_or_abort() and in drain(). It must outlive
  // those calls.
  void attach_tile_store(offload::TileStore& tile_store) { tile_store_ = &tile_store; }
  // Waits for all asynchronous work, which may read the caller's memory, and ignores its errors.
  void drain() noexcept;

  bool is_forked_child() const { return owner_pid_ != getpid(); }

  // A collective that returns the elementwise maximum of `flags`. They start with `row_count` rows
  // of one flag for each parameter. The flags of a Spread::kLocal parameter are reduced only over
  // its replicas, because other ranks hold different experts under that index.
  std::vector<std::uint8_t> all_reduce_parameter_flags(const std::string& label,
                                                       const std::vector<std::uint8_t>& flags,
                                                       int row_count = 1) const;

  const Config config;
  const std::shared_ptr<accelerator::Accelerator> accelerator;
  Profiler profiler;
  const comm::Communicator communicator;
  plan::Plan plan;  // Only offload::DeviceCache changes it.
  const comm::DeviceMesh mesh;
  const ops::cpu::ThreadPool thread_pool;
  const std::unique_ptr<ops::Kernels> kernels;

 private:
  void check_not_failed() const;
  void check_state_is_valid() const;
  void abort_with_error(const std::exception& error) noexcept;

  const pid_t owner_pid_ = getpid();
  EngineState state_ = EngineState::kIdle;
  std::string failure_message_;  // Set in kFailed.
  offload::TileStore* tile_store_ = nullptr;
};

// Validates `config`, creates the default of each empty member of `resources`, and calls
// `construct` on the accelerator's NUMA node. If that throws, the other ranks get an error too.
void start_runtime(const Config& config, Resources& resources,
                   const std::function<void()>& construct);

}  // namespace shardline::runtime
