#pragma once

#include <memory>
#include <span>

#include "engine/engine.h"

namespace shardline {

// The gradient reducer alone, for a program with its own optimizer. Like PyTorch's DDP, it averages
// gradients over the ranks in buckets, through a comm hook, overlapped with backward.
//
// Arguments: `parameter` is an index into Model::parameters. Tensors are in device memory, ordered
//            by the accelerator's current stream.
// Ranks:     all pass the same model, and make the same calls except for add_gradient() and
//            get_bytes_sent().
// Threads:   one call at a time.
// Failure:   a UsageError changes nothing. After any other exception every call throws.
class DataParallel {
 public:
  // Uses only `device`, `reducer`, `threads` and `timeout` of `config`. It throws as Engine's
  // constructor does.
  DataParallel(Model model, const Config& config, Resources resources = {});
  ~DataParallel();

  // Shares ownership of `hook`. Throws UsageError if a hook is already registered or configured.
  void register_comm_hook(std::shared_ptr<CommHook> hook);

  // Adds `gradient`, in any order and any number of times. Without an `owner` it must remain valid
  // and unchanged until finish(). Throws UsageError unless it has the parameter's size and dtype.
  void add_gradient(int parameter, const Gradient& gradient);

  // Ends a backward pass. Returns, by parameter, the mean over the ranks of the added gradients, or
  // an empty view for a frozen parameter. The values are valid until the next add_gradient() or
  // finish().
  std::span<const TensorView> finish();

  // Required after each optimizer step if the hook keeps state. `applied` says whether the
  // optimizer used the results since the last call, and `next_loss_scale` is the scale of the next
  // gradients.
  void settle(bool applied, double next_loss_scale = 1);

  // Returns the bytes that this rank has sent to others.
  Bytes get_bytes_sent() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace shardline
