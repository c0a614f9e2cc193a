shardline_layer(zero
  SOURCES cost.cpp parameter_coordinator.cpp prefetch_predictor.cpp unit_buffer_pool.cpp
          weight_checksums.cpp
  USES comm offload)
