#include "comm/traced_group.h"

#include "comm/process_group_wrapper.h"

namespace shardline::comm {
namespace {

class TracedGroup final : public ProcessGroupWrapper {
 public:
  TracedGroup(std::shared_ptr<ProcessGroup> group, Profiler& profiler)
      : ProcessGroupWrapper({std::move(group)}), profiler_(profiler) {}

  void all_to_all(Stream& stream, std::string label,
                  std::vector<SendRecvBuffers> buffers_by_rank) override {
    const auto start_time = std::make_shared<Profiler::Clock::time_point>();
    stream.launch_host_function([start_time] { *start_time = Profiler::Clock::now(); });
    get_host().group->all_to_all(stream, label, std::move(buffers_by_rank));
    stream.launch_host_function([&profiler = profiler_, start_time, label] {
      profiler.record_span("collective", label, *start_time);
    });
  }

  std::shared_ptr<ProcessGroup> create_subgroup(const std::vector<int>& members) override {
    return create_traced_group(create_host_subgroup(members).group, profiler_);
  }

 private:
  Profiler& profiler_;
};

}  // namespace

std::shared_ptr<ProcessGroup> create_traced_group(std::shared_ptr<ProcessGroup> group,
                                                  Profiler& profiler) {
  return std::make_shared<TracedGroup>(std::move(group), profiler);
}

}  // namespace shardline::comm
