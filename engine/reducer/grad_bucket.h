#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "accelerator/accelerator.h"
#include "base/tensor_view.h"
#include "comm/process_group.h"

namespace shardline {

namespace ops {
class Kernels;
}

// One rank's gradient for one parameter, in device memory.
struct Gradient {
  ConstTensorView values;
  // Keeps `values` alive, and may be null. The engine releases it on the caller's thread, inside a
  // later call.
  std::shared_ptr<const void> owner;
};

// One rank's gradients for a few parameters of one dtype and one process group: the argument of
// CommHook::reduce(). The hook's result is the final contents of buffer(), unless it calls
// use_reduce_scatter().
//
// Ownership: the engine owns the bucket. A hook may use it in CommHook::reduce() and in the
//            callback of then(). Its memory remains valid until the work enqueued on stream() has
//            completed.
// Ordering:  all memory is device memory, ordered by stream().
// Threads:   only the thread that called the hook.
class GradBucket {
 public:
  struct Entry {
    int parameter;  // Its index in Model::parameters.
    std::span<const std::int64_t> shape;
    Elements offset;  // In buffer(), which has no padding.
    Elements numel;
    // The gradient that was passed to add_gradient(), or the fp32 sum if there were several. Empty
    // if this rank has no gradient for the parameter.
    ConstTensorView gradient;
  };

  virtual ~GradBucket() = default;

  // Buckets are indexed in backward order. A bucket is passed to the hook again if gradients are
  // added after its reduction.
  virtual int index() const = 0;
  virtual bool is_last() const = 0;

  // Returns the entries in ascending order of Entry::parameter.
  virtual std::span<const Entry> get_entries() const = 0;
  // Returns the entry of `parameter`, which must be in this bucket.
  virtual const Entry& find_entry(int parameter) const = 0;
  virtual Elements get_numel() const = 0;
  // Returns the dtype of the parameters.
  virtual DType get_dtype() const = 0;

  // Returns the concatenated gradients in the parameters' dtype, with zeros for those that are
  // missing. The first call enqueues that copy.
  virtual const SharedTensor& buffer() = 0;
  // Returns the view of buffer() for `get_entries()[entry_index]`.
  virtual TensorView get_gradient(std::size_t entry_index) = 0;
  // Replaces buffer() by `values`, of any dtype. Throws Error unless it has get_numel() elements.
  virtual void set_buffer(SharedTensor values) = 0;

  // The process group to average over: all ranks or, for experts, the expert data-parallel group.
  virtual comm::ProcessGroupKind get_process_group_kind() const = 0;
  virtual comm::ProcessGroup& get_process_group() const = 0;
  virtual accelerator::Stream& stream() const = 0;
  // Returns the label to pass to the collectives of get_process_group().
  virtual const std::string& get_label() const = 0;
  // For the built-in hooks: ops::Kernels is not part of the installed API.
  virtual ops::Kernels& get_kernels() const = 0;

  // Returns uninitialized device memory, which is valid until the hook's result has been used.
  virtual ByteSpan allocate_scratch(Bytes size) = 0;
  template <class T>
  std::span<T> allocate_scratch(Elements numel) {
    return {reinterpret_cast<T*>(allocate_scratch(size_of<T>(numel)).data()), std::size_t(numel)};
  }

  // Enqueues an all-reduce that replaces `values` by their mean over get_process_group(), summed in
  // fp32 and in rank order.
  virtual void average(TensorView values) = 0;

  // Returns the ranges of buffer() that the ranks own, indexed by round and then by rank. A range
  // may be empty. Unless needs_full_result(), a rank uses the result only in the ranges that it
  // owns.
  virtual std::vector<std::vector<Range>> get_owned_ranges() const = 0;
  virtual bool needs_full_result() const = 0;

  // Delegates the reduction of the entries' gradients to the engine's reduce-scatter, which casts
  // them to `communication_dtype` if that is set.
  virtual void use_reduce_scatter(std::optional<DType> communication_dtype = {}) = 0;

  // Lets the hook's work overlap backward. `callback` is called on the caller's thread before the
  // next bucket is passed to the hook or backward ends, and may still call set_buffer().
  virtual void then(std::function<void(GradBucket&)> callback) = 0;
};

}  // namespace shardline
