# System libraries. packages.txt lists the Debian and Ubuntu packages that hold them. The installed
# package reads this file too. Those that are not found are listed in shardline_missing.
#
# They are found by file name, so that a copy under CMAKE_PREFIX_PATH works and wins: Debian's
# pkg-config files, and its config for Gloo, hold absolute paths.
set(shardline_missing "")

function(shardline_dependency alias package)
  cmake_parse_arguments(ARG "" "HEADER;LIBRARY;DEFINE" "" ${ARGN})
  string(MAKE_C_IDENTIFIER ${package} name)
  # The installed package uses only this name, so its user may still call find_package(fmt).
  set(target shardline::${name})
  if(TARGET ${target} OR (TARGET ${alias} AND NOT CMAKE_FIND_PACKAGE_NAME STREQUAL "shardline"))
    return()  # Found before, or an enclosing project has its own.
  endif()
  find_path(${name}_INCLUDE_DIR ${ARG_HEADER})
  if(ARG_LIBRARY)
    find_library(${name}_LIBRARY ${ARG_LIBRARY})
  endif()
  if(NOT ${name}_INCLUDE_DIR OR (ARG_LIBRARY AND NOT ${name}_LIBRARY))
    set(shardline_missing ${shardline_missing} ${package} PARENT_SCOPE)
    return()
  endif()
  add_library(${target} INTERFACE IMPORTED)
  target_include_directories(${target} INTERFACE ${${name}_INCLUDE_DIR})
  target_link_libraries(${target} INTERFACE ${${name}_LIBRARY})
  target_compile_definitions(${target} INTERFACE ${ARG_DEFINE})
  if(NOT CMAKE_FIND_PACKAGE_NAME STREQUAL "shardline")
    add_library(${alias} ALIAS ${target})
  endif()
endfunction()

# What to tell the user if shardline_missing is not empty.
function(shardline_explain_missing result)
  list(JOIN shardline_missing " " packages)
  string(CONCAT text "Shardline needs system libraries that were not found. On Debian or Ubuntu:\n"
    "  sudo apt-get install ${packages}\n"
    "Elsewhere install their equivalents, or add the prefix that holds them to CMAKE_PREFIX_PATH.")
  set(${result} "${text}" PARENT_SCOPE)
endfunction()

find_package(Threads REQUIRED)
shardline_dependency(fmt::fmt libfmt-dev HEADER fmt/core.h LIBRARY fmt DEFINE FMT_SHARED)
shardline_dependency(gloo libgloo-dev HEADER gloo/context.h LIBRARY gloo)
shardline_dependency(nlohmann_json::nlohmann_json nlohmann-json3-dev HEADER nlohmann/json.hpp)
shardline_dependency(TBB::tbb libtbb-dev HEADER tbb/parallel_for.h LIBRARY tbb)
shardline_dependency(hwy::hwy libhwy-dev HEADER hwy/highway.h LIBRARY hwy DEFINE HWY_SHARED_DEFINE)
shardline_dependency(numa::numa libnuma-dev HEADER numa.h LIBRARY numa)
shardline_dependency(uring::uring liburing-dev HEADER liburing.h LIBRARY uring)
shardline_dependency(xxhash::xxhash libxxhash-dev HEADER xxhash.h LIBRARY xxhash)
shardline_dependency(yaml::yaml libyaml-cpp-dev HEADER yaml-cpp/yaml.h LIBRARY yaml-cpp)
shardline_dependency(aio::aio libaio-dev HEADER libaio.h LIBRARY aio)
