shardline_layer(base
  SOURCES bytes.cpp dtype.cpp error.cpp hash.cpp host.cpp paths.cpp profiler.cpp strings.cpp
  PRIVATE nlohmann_json::nlohmann_json numa::numa xxhash::xxhash)
target_include_directories(shardline_base PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
target_compile_features(shardline_base PUBLIC cxx_std_20)
target_link_libraries(shardline_base PUBLIC fmt::fmt Threads::Threads)
