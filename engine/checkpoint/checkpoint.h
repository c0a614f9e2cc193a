#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/dtype.h"

// The options and results of Engine::save(), load() and export_model(), and the operations on a
// checkpoint that need no engine. docs/checkpoints.md specifies the file format.
namespace shardline::checkpoint {

// A caller-defined tensor in host memory that is saved with the engine's state.
//
// Ownership: a save does not use `bytes` after the call returns, and ignores `owner`. After a load,
//   `bytes` is valid for as long as a copy of `owner` exists.
struct Attachment {
  std::string name;          // Unique among a rank's attachments with the same `shared`.
  std::string dtype = "U8";  // A safetensors dtype name, such as "F32".
  std::vector<std::int64_t> shape;
  ConstByteSpan bytes;  // Its size must match `dtype` and `shape`.
  std::shared_ptr<const void> owner;
  // If false, a load returns the attachment to the rank that saved it; with a different world size,
  // every rank receives those of rank 0. If true, a load returns it to all ranks, and only the
  // ranks of the first expert-parallel group may save it.
  bool shared = false;
};

// The tensors and files that an export of the model writes.
struct ExportLayout {
  // One exported tensor: consecutive elements of a parameter, or an entire attachment of rank 0.
  struct Item {
    std::string key;      // The tensor's name in the exported file.
    std::string source;   // The name of the parameter or attachment.
    Elements offset = 0;  // The first element, in the flattened, unsharded parameter.
    std::vector<std::int64_t> shape;
    // Relative to the export directory. Empty selects model.safetensors, or with `adapter`
    // adapter_model.safetensors.
    std::string file;
    // Whether `source` is an attachment that was computed from parameters. If so, it is converted
    // to the export's dtype as they are.
    bool is_computed = false;
  };

  bool adapter = false;
  std::vector<Item> items;
  // Files without tensors, by relative path. `files` maps to the contents, and `attached_files` to
  // the name of the attachment of rank 0 that holds them.
  std::map<std::string, std::string> files;
  std::map<std::string, std::string> attached_files;
};

// Called periodically on the caller's thread with this rank's progress. If it throws, the operation
// fails on all ranks.
using ProgressCallback = std::function<void(Bytes completed_bytes, Bytes total_bytes)>;

struct SaveOptions {
  std::vector<Attachment> attachments;  // Not used after the call has returned.
  std::optional<ExportLayout> layout;   // The default exports every parameter under its name.
  ProgressCallback progress;            // Called only if `blocking`.
  // If false, save() returns before the shards are written. See Engine::save().
  bool blocking = true;
  // Stores a checksum instead of each parameter that is in no group and not in
  // `retained_parameters`. A load then keeps the live weight, and rejects the checkpoint if that
  // has another checksum.
  bool exclude_frozen_parameters = false;
  std::set<std::string> retained_parameters;
};

// The result of a save on this rank. Copies share the result. A default-constructed handle
// represents a successful save.
//
// Threads: any thread may call any method, also after the engine has been destroyed.
class SaveHandle {
 public:
  SaveHandle() = default;
  explicit SaveHandle(std::shared_future<void> result) : result_(std::move(result)) {}

  // Blocks until the checkpoint is complete and durable. If the save failed, throws the exception
  // that a blocking Engine::save() would have thrown.
  void wait() const;
  // Blocks for at most `timeout`, and returns whether the save has finished, successfully or not.
  bool is_done(std::chrono::milliseconds timeout = {}) const;
  // Returns the exception of a failed save, or null if the save is in progress or succeeded, or if
  // wait() has already thrown the exception. Does not block.
  std::exception_ptr get_unreported_error() const;

 private:
  std::shared_future<void> result_;
  std::shared_ptr<std::atomic<bool>> is_reported_ = std::make_shared<std::atomic<bool>>();
};

// Describes the checkpoint that Engine::load() read.
struct LoadReport {
  // The attachments for this rank. Each keeps its bytes alive through `owner`.
  std::vector<Attachment> attachments;
  bool has_same_world_size = true;  // Whether it was saved with the current world size.
  // Whether frozen parameters and buffers that the checkpoint does not list keep their values.
  bool omits_frozen = false;
  std::int64_t step_count = 0;
  std::int64_t update_count = 0;  // The steps that were not skipped.
  // The state of the step that was in progress at the save: the number of end_backward() calls, and
  // the indices of the parameters that have a gradient. LoadOptions::weights_only restores neither.
  std::int64_t backward_count = 0;
  std::vector<int> parameters_with_gradient;
};

struct LoadOptions {
  // Called on the caller's thread before the engine's state changes. If it throws, the load fails
  // on all ranks.
  std::function<void(const LoadReport&)> validate;
  ProgressCallback progress;
  // Loads weights and masters, and leaves the moments, counters, loss scale and hook state
  // unchanged.
  bool weights_only = false;
};

// Writes the weights in `checkpoint` to `directory`, which is created if necessary, as safetensors
// files that transformers can load. If `dtype` is set, parameters are rounded to it from their
// masters; otherwise they keep their dtypes. It needs no engine and is not a collective.
//
// Failure: throws CheckpointError if `checkpoint` is missing or corrupt, if `directory` cannot be
//   written, or if another export is writing to it. An exception from `progress` propagates.
void export_model(const std::filesystem::path& checkpoint, const std::filesystem::path& directory,
                  std::optional<DType> dtype = {}, const ProgressCallback& progress = {});

// Reads all files of `checkpoint`, verifies that it is complete and that every checksum matches,
// and returns its manifest as JSON. It needs no engine and is not a collective.
//
// Failure: throws CheckpointError if a check or a read fails. An exception from `progress`
//   propagates.
std::string inspect_checkpoint(const std::filesystem::path& checkpoint,
                               const ProgressCallback& progress = {});

}  // namespace shardline::checkpoint
