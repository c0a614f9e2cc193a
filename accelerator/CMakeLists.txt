shardline_layer(accelerator
  SOURCES accelerator.cpp cpu/accelerator.cpp cpu/memory.cpp cpu/stream.cpp
  USES base)

if(SHARDLINE_CUDA)
  target_sources(shardline_accelerator PRIVATE cuda/accelerator.cpp cuda/stream.cpp)
  target_link_libraries(shardline_accelerator PRIVATE CUDA::cudart_static)
else()
  target_sources(shardline_accelerator PRIVATE cuda/stub.cpp)
endif()
