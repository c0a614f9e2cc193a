#pragma once

#include <algorithm>
#include <fstream>
#include <sstream>

#include "tests/cpp/engine/fixture.h"

namespace shardline::tests {

using Path = std::filesystem::path;

// Returns a workload without steps, so that Trainer::run() only reads the state.
inline Workload make_stepless_workload(DType dtype) {
  return {make_workload(dtype).model, {}};
}

inline void run_steps(Trainer& trainer, int first_step, int end_step) {
  for (int step = first_step; step < end_step; ++step) {
    trainer.forward();
    trainer.backward(step, 0);
    trainer.get_engine().step();
  }
}

inline std::string read_file_contents(const Path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

inline std::vector<std::string> list_directory(const Path& directory) {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(directory)) {
    names.push_back(entry.path().filename());
  }
  std::ranges::sort(names);
  return names;
}

class CheckpointTest : public EngineTest {
 protected:
  void run_with_trainers(int world_size, const Workload& workload, const Config& config,
                         const std::function<void(Trainer&)>& body) const {
    run_on_ranks(world_size, [&](Resources resources) {
      Trainer trainer(workload, config, std::move(resources));
      body(trainer);
    });
  }

  Path get_checkpoint_path() const { return get_directory() / "saved"; }
};

}  // namespace shardline::tests
