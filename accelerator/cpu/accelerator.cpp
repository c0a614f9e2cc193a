#include "accelerator/cpu/accelerator.h"

#include "accelerator/cpu/memory.h"
#include "accelerator/cpu/stream.h"

namespace shardline::accelerator::cpu {
namespace {

class CpuAccelerator final : public Accelerator {
 public:
  std::string_view get_name() const override { return "cpu"; }
  bool shares_host_memory() const override { return true; }
  bool can_access_pinned_memory() const override { return true; }
  std::optional<Bytes> get_total_memory() const override { return std::nullopt; }

  Buffer allocate_impl(Bytes size) override { return map_memory(size, Bytes(256)); }
  Buffer allocate_pinned_impl(Bytes size, Bytes alignment) override {
    return map_pinned_memory(size, alignment);
  }

  std::unique_ptr<Stream> create_stream(std::string_view name) override {
    return create_thread_stream(name);
  }
  Stream& get_current_stream() override { return *current_stream_; }
  std::unique_ptr<Graph> create_graph() override { return create_host_graph(); }

  void manual_seed(std::uint64_t seed) override { seed_ = seed; }
  std::uint64_t get_initial_seed() const override { return seed_; }

 private:
  std::unique_ptr<Stream> current_stream_ = create_inline_stream();
  std::uint64_t seed_ = 0;
};

}  // namespace

std::shared_ptr<Accelerator> create_accelerator() {
  return std::make_shared<CpuAccelerator>();
}

}  // namespace shardline::accelerator::cpu
