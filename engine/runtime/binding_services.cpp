#include "engine/runtime/binding_services.h"

#include "comm/collective_error_scope.h"
#include "engine/runtime/engine_impl.h"

namespace shardline::runtime {

comm::GroupInfo get_group_info(const Engine& engine, comm::ProcessGroupKind kind) {
  return get_impl(engine).context.plan.get_group_info(kind);
}

void broadcast_bytes(Engine& engine, const std::string& name, ByteSpan bytes) {
  RuntimeContext& context = get_impl(engine).context;
  context.run_or_abort([&] {
    const auto& [group, stream] = context.communicator.host;
    group->broadcast(*stream, fmt::format("broadcasting '{}'", name), bytes);
    stream->synchronize();
  });
}

std::vector<std::uint8_t> all_reduce_max(Engine& engine, const std::string& label,
                                         const std::vector<std::uint8_t>& values) {
  RuntimeContext& context = get_impl(engine).context;
  return context.run_or_abort([&] {
    const auto stall = context.profiler.start_stall(Stall::kNetwork, label);
    return context.communicator.all_reduce_max(label, values);
  });
}

void propagate_error(Engine& engine, const std::string& label,
                     const std::optional<std::string>& local_error) {
  RuntimeContext& context = get_impl(engine).context;
  context.run_or_abort([&] {
    const auto stall = context.profiler.start_stall(Stall::kNetwork, label);
    comm::CollectiveErrorScope error_scope(context.communicator);
    if (local_error) error_scope.run([&] { throw Error("{}", *local_error); });
    error_scope.propagate_error(label);
  });
}

std::vector<std::uint64_t> compute_frozen_checksums(Engine& engine) {
  EngineImpl& impl = get_impl(engine);
  return impl.context.run_or_abort([&] { return impl.checkpointer.compute_frozen_checksums(); });
}

std::function<void(std::string_view)> create_abort_callback(const Engine& engine) {
  return get_impl(engine).context.mesh.create_abort_callback();
}

}  // namespace shardline::runtime
