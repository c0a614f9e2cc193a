#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "accelerator/accelerator.h"
#include "base/error.h"
#include "base/tensor_view.h"
#include "comm/process_group.h"
#include "engine/checkpoint/checkpoint.h"
#include "engine/config/config.h"
#include "engine/model.h"
#include "engine/reducer/comm_hook.h"
#include "engine/step_report.h"

namespace shardline {

class Engine;

namespace swap {
class IoBackend;
}
namespace runtime {
struct EngineImpl;
EngineImpl& get_impl(const Engine& engine);  // Not part of the installed API.
}  // namespace runtime

using config::Config;
using config::Hyperparameters;

// The unsharded values of a parameter in device memory. `owner` keeps that memory valid, and up to
// date across steps, even after Engine::release().
using Weight = SharedTensor;

// The dependencies of an engine, which shares ownership of them. It creates a default for each
// empty member.
struct Resources {
  // A group for host memory. The default is comm::create_group_from_environment().
  std::shared_ptr<comm::ProcessGroup> group;
  // The default is a GPU if the config's `device` is `cuda`, and otherwise the CPU.
  std::shared_ptr<accelerator::Accelerator> accelerator;
  // For fault injection in tests. The default is selected by the config's `offload.io`.
  std::shared_ptr<swap::IoBackend> io;
  // Called on the caller's thread, inside an Engine call. It must not throw or call the engine. The
  // default prints `message` to stderr.
  std::function<void(const std::string& message)> on_warning;
};

// The outputs of Engine::full_state(), in host memory. Each has the parameter's element count.
struct FullState {
  std::span<float> master;
  std::span<float> exp_avg;
  std::span<float> exp_avg_sq;
};

// Counters of this rank, since the engine's construction.
struct Stats {
  std::int64_t steps = 0;  // Including skipped steps, and those of a loaded checkpoint.
  std::int64_t skipped_steps = 0;
  // The peak allocation on each tier.
  Bytes device_memory;
  Bytes ram;
  Bytes disk;
  Bytes device_cache;  // The current size of the cache of `offload.device_memory`.
  // Bytes transferred over PCIe, to and from swap files, and to other ranks.
  Bytes to_device;
  Bytes from_device;
  Bytes disk_read;
  Bytes disk_written;
  Bytes sent;
  // The time for which the caller's thread has been blocked, by cause.
  std::chrono::duration<double> stalled_on_disk{};
  std::chrono::duration<double> stalled_on_network{};
  std::chrono::duration<double> stalled_on_update{};
  int gathered_units = 0;  // At stage 3: the number of units that are unsharded now.
  // Of the offloaded optimizer state that is not cached: the fraction that a GPU updated in the
  // last step.
  double device_update_fraction = 0;
  int threads = 0;                  // Of the CPU update.
  std::string simd;                 // The instruction set of the CPU kernels.
  std::string collectives;          // The backend for device memory: "gloo" or "nccl".
  std::optional<IoBackendKind> io;  // Empty without swap files.
  bool direct_io = false;
};

// Holds a model's weights, gradients and optimizer state, sharded across ranks. It has no autograd:
//
//   initialize(unit)                                              once for each unit
//   acquire(unit, kForward)   compute                 release     for each unit
//   acquire(unit, kBackward)  compute, add_gradient   release     for each unit, in reverse
//   end_backward()
//   step()                                                        after any number of those
//
// Arguments: `unit` and `parameter` are indices into Model::units and Model::parameters. Tensors
//            are in device memory and ordered by the accelerator's current stream, unless a call
//            says otherwise.
// Ownership: a call does not use its arguments after it returns, except for add_gradient().
// Ranks:     all make the same calls in the same order, except for add_gradient(), mark_written(),
//            synchronize(), stats() and the const methods. Below stage 3 acquire() and release()
//            are exempt too, except in a backward pass with experts. A mismatch throws CommError.
// Threads:   one call at a time, from any thread. A forked child process cannot use the engine.
// Failure:   a UsageError changes nothing. See step(), save() and load() for the other recoverable
//            errors. After any other exception every call throws, except for set_sync() and the
//            const methods, and the other ranks get a CommError in their next collective.
class Engine {
 public:
  // Throws UsageError if `model` is malformed, and ConfigError if `config` is invalid or exceeds
  // its memory budget, or if either differs between ranks.
  Engine(Model model, const Config& config, Resources resources = {});
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) = delete;
  // Waits for all asynchronous work. Not a collective.
  ~Engine();

  // The references are valid for the engine's lifetime. The model has the dtypes that `precision`
  // selected.
  const Model& get_model() const;
  const Config& get_config() const;
  accelerator::Accelerator& get_accelerator() const;
  int rank() const;
  // Returns the world size.
  int ranks() const;

  // Sets the initial weights of `unit` to rank 0's `values`: one tensor for each of the unit's
  // parameters, in any dtype. Masters keep the precision of `values`. A tensor with null data
  // leaves its weight unspecified. If `values` is empty, all weights of the unit are unspecified. A
  // Spread::kSplit tensor contains all experts, and a Spread::kLocal one is taken from its first
  // replica. Throws UsageError if the sizes do not match or `unit` is already initialized.
  void initialize(int unit, std::span<const ConstTensorView> values);
  // Sets the weight and the master of a `parameter` that initialize() left unspecified. Its
  // replicas pass equal `values`, shaped as for initialize(). The unit need not be acquired. Throws
  // UsageError after the first step.
  void initialize_parameter(int parameter, ConstTensorView values);

  // Makes the unsharded weights of `unit` available, with the last step applied. At stage 3 this
  // all-gathers them, and prefetches the next units. Calls do not nest: one release() ends them
  // all.
  void acquire(int unit, Purpose purpose);
  // At stage 3, frees the unsharded weights unless a Weight refers to them. It implies
  // end_unit_backward(). To detect writes, it synchronizes the current stream if a shard is on
  // NVMe, in RAM that kernels cannot access, or being read by an asynchronous save. With NCCL, it
  // blocks for all ranks if it starts a reduction.
  void release(int unit);
  // Declares that `unit` gets no more gradients in this backward pass, so their reduction can
  // start. The unit remains acquired. Does nothing unless it was acquired for Purpose::kBackward.
  void end_unit_backward(int unit);
  // Returns the writable weight, with only this rank's experts. Throws UsageError unless its unit
  // is acquired.
  Weight weight(int parameter) const;
  // Returns the shape of weight(), which is valid for the engine's lifetime.
  std::span<const std::int64_t> get_local_shape(int parameter) const;
  // Replaces each weight of the acquired `unit` by that of its first replica.
  void broadcast_weights(int unit);

  // A write to a 16-bit weight, which the engine detects by a checksum, resets its fp32 master to
  // that weight. mark_written() forces the reset for `parameters` even if no bit has changed. A
  // mark on one rank applies to all replicas. A load clears the marks.
  void mark_written(std::span<const int> parameters);
  // Blocks, and throws UsageError on all ranks if a weight was written on some ranks only. step(),
  // save(), export_model() and full_state() make the same check, and a step that throws keeps its
  // gradients. To recover, call broadcast_weights() or load() or, below stage 3, make the values
  // equal.
  //
  // On a GPU without offload, step() does not wait for the check. On a mismatch it skips the update
  // and drops its gradients, and the next call that makes the check throws.
  void verify_replicas();

  // Both take a Spread::kSplit `parameter` whose unit is acquired, and a `full_tensor` with all its
  // experts, or throw UsageError. gather_experts() copies the experts of all ranks into it.
  // scatter_experts() distributes rank 0's over rank 0's expert-parallel group; call
  // broadcast_weights() next, to update the other replicas.
  void gather_experts(int parameter, TensorView full_tensor);
  void scatter_experts(int parameter, ConstTensorView full_tensor);

  // All-to-all in the expert-parallel group, which consists of `experts.parallel_size` consecutive
  // ranks. They are ordered with the engine's collectives. `label` completes "rank 1 is ..." in a
  // collective mismatch error.
  //
  // Sends each rank an equal consecutive part of `counts`, and blocks to return the received parts.
  std::vector<std::int64_t> exchange_counts(const std::string& label,
                                            const std::vector<std::int64_t>& counts);
  // `buffers` has an entry for each rank of the group, including this one.
  void exchange(const std::string& label, const std::vector<comm::SendRecvBuffers>& buffers);

  // Shares ownership of `hook`. Throws UsageError if a hook is already registered or configured, or
  // if the current step has gradients.
  void register_comm_hook(std::shared_ptr<CommHook> hook);

  bool uses_loss_scaling() const;
  // Returns the factor to multiply the loss by; step() divides the gradients by it. It may wait for
  // the last step.
  double loss_scale();

  // While `sync` is false, every backward pass must be followed by another before step(), and
  // stages 0 and 1 defer their reduction. Throws UsageError during a backward pass.
  void set_sync(bool sync);
  // Adds `gradient`, which has the dtype and size of weight(), in any order and any number of
  // times. Without an `owner` it must remain valid and unchanged until the backward pass ends.
  // Throws UsageError on a mismatch or a frozen `parameter`.
  void add_gradient(int parameter, const Gradient& gradient);
  // Enqueues the remaining reductions. A parameter without a gradient on this rank contributes
  // zeros.
  void end_backward();
  // Aborts a backward pass that raised an exception. If add_gradient() was called in it, step() and
  // further backward passes throw UsageError until discard_gradients() is called.
  void abort_backward();
  // Drops the gradients of the current step.
  void discard_gradients();
  // Returns the number of end_backward() calls in the current step, including those of a loaded
  // checkpoint.
  std::int64_t get_backward_count() const;
  // For a parameter in no group, after end_backward(): replaces this rank's `gradient` by the mean
  // over ranks, summed in fp32 in rank order and rounded once. Experts are summed over their
  // replicas, and also divided by ranks(). Comm hooks and the loss scale do not apply.
  void average_gradient(int parameter, TensorView gradient);

  // Clips and applies the gradients. `groups` has an entry for each parameter group, or is empty to
  // use the config's values for all. It blocks for all ranks and, with `offload.optimizer`, for the
  // gradient norm, and then enqueues the update. acquire() waits for the update of its unit and of
  // the units that it prefetches. step() waits only for that of units that are acquired or that a
  // Weight refers to.
  //
  // An invalid hyperparameter throws ConfigError and changes nothing. A non-finite gradient skips
  // the update. Unless a dynamic loss scale can still decrease, the first of consecutive skipped
  // steps warns, and the 50th throws SkippedStepsError; if step() does not wait for the GPU, the
  // next step() does that.
  StepReport step(std::span<const Hyperparameters> groups = {});

  // Both block, and write fp32 to host memory of the parameter's size: all experts for
  // Spread::kSplit, and this rank's for Spread::kLocal. They throw UsageError for a frozen
  // `parameter`, or during a backward pass.
  //
  // Writes the averaged and unscaled gradient, before clipping, or zeros. Requires an
  // end_backward() in this step.
  void full_grad(int parameter, std::span<float> output);
  // Returns the number of updates that have been applied to `parameter`.
  std::int64_t full_state(int parameter, const FullState& output);

  // save(), load() and export_model() take a local `directory` that all ranks share; a leading ~ is
  // the home directory. They throw CheckpointError on all ranks or on none, with a callback's
  // exception nested in it.
  //
  // Saves the state, including the gradients of the current step. A failure leaves the engine
  // unchanged, and `directory` with the complete old or new checkpoint.
  //
  // Unless `options.blocking`, it returns early, and the next update waits until the shards have
  // been read. So does a write to a weight at stage 3 and, below it, acquire() with
  // Purpose::kAccess; any other write before the next step fails the save. The next save(), load()
  // or export_model() and the destructor wait for completion. Unless SaveHandle::wait() has thrown
  // the save's error on all ranks, the next of those three calls or step() throws it and does
  // nothing else; the destructor prints it.
  checkpoint::SaveHandle save(const std::filesystem::path& directory,
                              const checkpoint::SaveOptions& options = {});
  // Replaces the state and the gradients, and needs no initialize(). After a failure the engine is
  // either unchanged, or throws UsageError from every call but another load().
  checkpoint::LoadReport load(const std::filesystem::path& directory,
                              const checkpoint::LoadOptions& options = {});
  // Writes the files that checkpoint::export_model() would write from a save of the current state.
  void export_model(const std::filesystem::path& directory, std::optional<DType> dtype = {},
                    const checkpoint::SaveOptions& options = {});

  // Overrides the config's `offload.device_memory`, and blocks while buffers move between the
  // device and their tiers. Not a collective. Throws UsageError if the config does not set that
  // key, the current step has gradients or device memory runs out, and ConfigError if `budget` is
  // invalid. The engine remains usable after either.
  void set_device_memory(const config::MemoryBudget& budget);

  // Waits for all asynchronous work, except for the commit of an asynchronous save.
  void synchronize();
  // Waits for the gradient norm of the last step.
  Stats stats();

 private:
  friend runtime::EngineImpl& runtime::get_impl(const Engine& engine);

  std::unique_ptr<runtime::EngineImpl> impl_;
};

}  // namespace shardline
