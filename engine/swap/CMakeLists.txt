shardline_layer(swap
  SOURCES aio_backend.cpp buffer_pool.cpp file.cpp io_backend.cpp io_queue.cpp probe.cpp swap_file.cpp
          thread_backend.cpp uring_backend.cpp
  USES accelerator
  PRIVATE uring::uring aio::aio)
