find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)

set(launcher "")
if(SHARDLINE_SANITIZE)
  # New kernels may place libraries where the sanitizers keep their shadow memory.
  execute_process(COMMAND setarch -R true RESULT_VARIABLE setarch_status ERROR_QUIET)
  if(setarch_status EQUAL 0)
    set(launcher setarch -R)
  endif()
else()
  add_compile_options(-O1)  # These take longer to compile than to run.
endif()

function(shardline_test_objects name directory)
  file(GLOB sources CONFIGURE_DEPENDS ${directory}/*.cpp)
  add_library(${name} OBJECT ${sources})
  target_link_libraries(${name} PUBLIC shardline::shardline GTest::gmock_main rapidcheck hwy::hwy)
  target_compile_definitions(${name} PRIVATE SHARDLINE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  set_property(GLOBAL APPEND PROPERTY shardline_test_objects ${name})
endfunction()

function(shardline_test name filter)
  add_executable(${name}_test)
  target_link_libraries(${name}_test PRIVATE test_support ${ARGN})
  set_target_properties(${name}_test PROPERTIES ENABLE_EXPORTS ON)  # For the NCCL double.
  if(simulator IN_LIST ARGN)
    add_dependencies(${name}_test nccl_double)
  endif()
  add_test(NAME ${name} COMMAND ${launcher} $<TARGET_FILE:${name}_test>
    --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT RC_PARAMS=seed=1 TIMEOUT 1800)
endfunction()

shardline_test_objects(test_support support)
add_library(real_gpu OBJECT real_gpu.cpp)
target_link_libraries(real_gpu PRIVATE test_support)

# Its objects define the CUDA runtime's functions, so the linker leaves the real ones out.
set(gpu real_gpu)
if(SHARDLINE_CUDA)
  set(gpu simulator)
  add_library(nccl_double SHARED simulator/nccl/nccl.cpp)
  set_target_properties(nccl_double PROPERTIES OUTPUT_NAME nccl SOVERSION 2 UNITY_BUILD OFF
    LIBRARY_OUTPUT_DIRECTORY nccl_double)
  target_include_directories(nccl_double PRIVATE ${PROJECT_SOURCE_DIR})
  target_include_directories(nccl_double SYSTEM PRIVATE ${NCCL_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(nccl_double PRIVATE fmt::fmt)

  shardline_test_objects(simulator simulator)
  target_include_directories(simulator SYSTEM PUBLIC ${NCCL_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_definitions(simulator PRIVATE SHARDLINE_NCCL_DOUBLE="$<TARGET_FILE:nccl_double>")
  target_compile_options(simulator PRIVATE -O2)
  # bench_simulated links the other objects without this one.
  set_source_files_properties(simulator/setup.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

  shardline_test_objects(simulated_cases simulated)
  target_sources(simulated_cases PRIVATE ${PROJECT_SOURCE_DIR}/benchmarks/simulated/lower_bound.cpp
    ${PROJECT_SOURCE_DIR}/benchmarks/simulated/training_loop.cpp)
  target_link_libraries(simulated_cases PRIVATE simulator)
  shardline_test(simulated * simulated_cases simulator)
endif()

# One program for each layer, from the directory of that name.
foreach(layer IN ITEMS base accelerator ops comm config plan swap reducer engine)
  shardline_test_objects(${layer}_cases ${layer})
  shardline_test(${layer} * ${layer}_cases ${gpu})
endforeach()

# The engine's calls on files reach the C library through checkpoint/faults.cpp.
shardline_test_objects(checkpoint_cases checkpoint)
target_link_libraries(checkpoint_cases PRIVATE nlohmann_json::nlohmann_json)
foreach(call IN ITEMS open close pread pwrite fallocate ftruncate fsync rename unlink mkdir link
    symlink)
  target_link_options(checkpoint_cases INTERFACE LINKER:--wrap=${call})
endforeach()
shardline_test(checkpoint * checkpoint_cases ${gpu})

# The longest start first, so that the others run beside them.
set_tests_properties(engine checkpoint PROPERTIES COST 100)

# The cases that run on every device, on a real GPU. Without one they skip.
shardline_test(gpu */cuda accelerator_cases ops_cases comm_cases reducer_cases engine_cases
  checkpoint_cases real_gpu)
set_tests_properties(gpu PROPERTIES SKIP_REGULAR_EXPRESSION "PASSED  \\] 0 tests")
