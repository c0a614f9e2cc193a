shardline_layer(engine
  SOURCES engine.cpp runtime/backward_executor.cpp runtime/binding_services.cpp
          runtime/cache_manager.cpp
          runtime/checkpointer.cpp runtime/context.cpp runtime/data_parallel.cpp
          runtime/engine_impl.cpp runtime/expert_parallel.cpp runtime/full_tensor_reader.cpp
          runtime/components.cpp runtime/parameter_initializer.cpp runtime/pending_save.cpp
          runtime/planner.cpp runtime/shard_initializer.cpp runtime/step_executor.cpp
          runtime/write_tracker.cpp
  USES checkpoint)
add_library(shardline::shardline ALIAS shardline_engine)
