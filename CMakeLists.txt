cmake_minimum_required(VERSION 3.22)
project(shardline VERSION 0.1.0 LANGUAGES CXX)

option(SHARDLINE_PYTHON "Build the Python module" OFF)
option(SHARDLINE_DEVELOP "Build tests, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Contracting a * b + c would make results depend on the compiler and the SIMD target.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-Wall;-Wextra;-Wno-missing-field-initializers>")

include(cmake/dependencies.cmake)
include(cmake/cuda.cmake)

# One library a folder. It links only the layers that it names, so the linker keeps their order.
function(shardline_layer name)
  cmake_parse_arguments(LAYER "" "" "SOURCES;USES;PRIVATE" ${ARGN})
  add_library(shardline_${name} STATIC ${LAYER_SOURCES})
  list(TRANSFORM LAYER_USES PREPEND shardline_)
  target_link_libraries(shardline_${name} PUBLIC ${LAYER_USES} PRIVATE ${LAYER_PRIVATE})
endfunction()

add_subdirectory(base)
add_subdirectory(accelerator)
add_subdirectory(ops)
add_subdirectory(comm)
add_subdirectory(engine/config)
add_subdirectory(engine/plan)
add_subdirectory(engine/swap)
add_subdirectory(engine/offload)
add_subdirectory(engine/reducer)
add_subdirectory(engine/zero)
add_subdirectory(engine)

if(SHARDLINE_PYTHON)
  add_subdirectory(python)
endif()
if(SHARDLINE_DEVELOP)
  enable_testing()
  add_subdirectory(benchmarks)
  add_subdirectory(examples)
  add_subdirectory(tests/cpp)
endif()
