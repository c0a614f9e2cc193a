shardline_layer(optim
  SOURCES adam.cpp buffer_codec.cpp cost.cpp cpu_update.cpp gradient_accumulator.cpp
          gradient_log.cpp loss_scaler.cpp lr_schedule.cpp optimizer.cpp shard_accessor.cpp
          skipped_step_monitor.cpp step_result.cpp update_balancer.cpp
          update_step.cpp
  USES zero)
