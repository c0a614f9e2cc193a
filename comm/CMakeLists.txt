shardline_layer(comm
  SOURCES checked_group.cpp collective_error_scope.cpp communicator.cpp device_mesh.cpp
          gloo/cross_memory_attach.cpp gloo/group.cpp gloo/transport.cpp process_group.cpp
          rendezvous/directory_store.cpp rendezvous/environment.cpp staged_group.cpp
          traced_group.cpp
  USES accelerator
  PRIVATE gloo)

if(SHARDLINE_CUDA)
  target_sources(shardline_comm PRIVATE nccl/communicator.cpp nccl/group.cpp nccl/library.cpp)
  target_include_directories(shardline_comm SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_link_libraries(shardline_comm PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
else()
  target_sources(shardline_comm PRIVATE nccl/stub.cpp)
endif()
