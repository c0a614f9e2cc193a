#pragma once

#include "engine/runtime/cache_manager.h"
#include "engine/runtime/checkpointer.h"
#include "engine/runtime/full_tensor_reader.h"

namespace shardline::runtime {

// The components of an Engine, in the order of their dependencies.
struct EngineImpl {
  EngineImpl(Model model, Config config, Resources& resources);
  EngineImpl(const EngineImpl&) = delete;
  EngineImpl& operator=(const EngineImpl&) = delete;
  ~EngineImpl();

  // Throws UsageError unless `unit` is a valid index, initialized and acquired.
  void check_acquired(int unit) const;
  Stats collect_stats();

  RuntimeContext context;
  Components components;
  ExpertParallel expert_parallel;
  ParameterInitializer initializer;
  WriteTracker write_tracker;
  BackwardExecutor backward_executor;
  PendingSave pending_save;
  StepExecutor step_executor;
  CacheManager cache_manager;
  FullTensorReader full_tensor_reader;
  Checkpointer checkpointer;
};

}  // namespace shardline::runtime
