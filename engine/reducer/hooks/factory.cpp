#include "engine/reducer/hooks/factory.h"

#include "engine/reducer/cost.h"
#include "engine/reducer/hooks/layout.h"
#include "engine/reducer/hooks/power_sgd.h"
#include "engine/reducer/hooks/quantization.h"

namespace shardline::reducer {
namespace {

class ReduceScatterHook final : public CommHook {
 public:
  explicit ReduceScatterHook(std::optional<DType> communication_dtype)
      : communication_dtype_(communication_dtype) {}
  void reduce(GradBucket& bucket) override { bucket.use_reduce_scatter(communication_dtype_); }

 private:
  std::optional<DType> communication_dtype_;
};

// Performs no reduction: the owner of each element uses its local gradient as the average.
class NoopHook final : public CommHook {
 public:
  void reduce(GradBucket& /*bucket*/) override {}
};

}  // namespace

std::unique_ptr<CommHook> create_hook(const plan::Plan& plan, accelerator::Accelerator& accelerator,
                                      const ops::cpu::ThreadPool& thread_pool) {
  if (plan.hook.is_low_rank()) return create_power_sgd_hook(plan, accelerator, thread_pool);
  if (uses_quantization(plan)) return create_quantization_hook(plan, accelerator, thread_pool);
  if (plan.hook.type == config::HookType::kNoop) return std::make_unique<NoopHook>();
  return std::make_unique<ReduceScatterHook>(get_communication_dtype(plan));
}

}  // namespace shardline::reducer
