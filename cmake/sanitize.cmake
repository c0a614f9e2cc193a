# Instruments everything with SHARDLINE_SANITIZE, which the presets set. They use Clang: with one
# precompiled header, templates included, it needs less than half the time that GCC does.
set(SHARDLINE_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize=. Builds only the C++ tests")
if(NOT SHARDLINE_SANITIZE)
  return()
endif()

add_compile_options(-fsanitize=${SHARDLINE_SANITIZE} -fno-sanitize-recover=all -g1
  -fno-omit-frame-pointer)
add_link_options(-fsanitize=${SHARDLINE_SANITIZE})
# Leaves AVX2, NEON and portable C++. AVX-512 comes from the same source.
add_compile_definitions("HWY_BROKEN_TARGETS=(HWY_AVX3|HWY_AVX3_DL)")

# Compiles the headers once for all the targets.
function(shardline_share_headers name)
  cmake_parse_arguments(ARG "" "" "HEADERS;TARGETS" ${ARGN})
  file(CONFIGURE OUTPUT ${name}.cpp CONTENT "")
  add_library(${name} OBJECT ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
  target_link_libraries(${name} PRIVATE fmt::fmt Threads::Threads)
  target_precompile_headers(${name} PRIVATE ${ARG_HEADERS})
  foreach(target IN LISTS ARG_TARGETS)
    target_precompile_headers(${target} REUSE_FROM ${name})
  endforeach()
endfunction()

# Optimizing takes longer than it saves, except in the kernels and the tests' own arithmetic.
function(shardline_shorten_build)
  target_compile_options(shardline_ops PRIVATE -O1)
  if(SHARDLINE_SANITIZE MATCHES address)
    # Unrolled, with each check inline, Adam's kernel takes very long to optimize.
    set_property(SOURCE ops/cpu/adam.cpp TARGET_DIRECTORY shardline_ops PROPERTY COMPILE_OPTIONS
      -fno-unroll-loops -fsanitize-address-outline-instrumentation)
  endif()

  set_source_files_properties(tests/cpp/support/training.cpp TARGET_DIRECTORY test_support
    PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)

  set(common <algorithm> <array> <atomic> <chrono> <cmath> <condition_variable> <deque> <filesystem>
    <fstream> <functional> <future> <map> <memory> <mutex> <numeric> <optional> <random> <set>
    <span> <sstream> <string> <thread> <vector> <fmt/format.h>)
  get_property(layers GLOBAL PROPERTY shardline_layers)
  list(REMOVE_ITEM layers shardline_ops)
  shardline_share_headers(layer_headers HEADERS ${common} TARGETS ${layers})

  get_property(tests GLOBAL PROPERTY shardline_test_objects)
  shardline_share_headers(test_headers HEADERS ${common} <gmock/gmock.h> TARGETS ${tests})
  target_compile_definitions(test_headers PRIVATE GTEST_HAS_PTHREAD=1)  # As GTest::gmock does.
endfunction()
cmake_language(DEFER CALL shardline_shorten_build)
