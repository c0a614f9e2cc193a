find_package(benchmark REQUIRED)

add_executable(limits limits.cpp disk.cpp memory.cpp)
target_link_libraries(limits PRIVATE shardline::shardline benchmark::benchmark TBB::tbb)

# The same harness, around the comparisons of gpu.cpp.
add_executable(gpu_limits limits.cpp gpu.cpp)
target_link_libraries(gpu_limits PRIVATE shardline::shardline benchmark::benchmark)

if(SHARDLINE_CUDA)
  # The simulator's objects replace the CUDA runtime. setup.cpp is only for GoogleTest programs.
  add_executable(bench_simulated simulated/host_kernels.cpp simulated/host_rates.cpp
    simulated/lower_bound.cpp simulated/main.cpp simulated/report.cpp simulated/training_loop.cpp
    "$<FILTER:$<TARGET_OBJECTS:simulator>,EXCLUDE,/setup\\.cpp>")
  target_include_directories(bench_simulated SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(bench_simulated PRIVATE shardline::shardline nlohmann_json::nlohmann_json)
  # The mangled names of ops::cpu::ThreadPool::run(std::span<const Job>), for host_kernels.cpp.
  foreach(job IN ITEMS AdamJob LoggedAdamJob AccumulateJob)
    string(LENGTH ${job} length)
    set(symbol _ZNK9shardline3ops3cpu10ThreadPool3runESt4spanIKNS0_${length}${job}ELm18446744073709551615EE)
    target_compile_definitions(bench_simulated PRIVATE SHARDLINE_RUN_${job}="${symbol}")
    target_link_options(bench_simulated PRIVATE LINKER:--wrap=${symbol})
  endforeach()
else()
  add_custom_target(bench_simulated
    COMMAND ${CMAKE_COMMAND} -E echo "bench-simulated needs the CUDA headers, but no GPU."
      "This build has SHARDLINE_CUDA=OFF. Put nvcc 12 or newer on the PATH, then run make clean."
    COMMAND ${CMAKE_COMMAND} -E false
    VERBATIM)
endif()
