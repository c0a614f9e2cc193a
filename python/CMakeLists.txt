find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  message(FATAL_ERROR "Python 3.10 or newer with its headers was not found. Install python3-dev, "
                      "or set Python_EXECUTABLE to a Python that has them.")
endif()
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NB_SUPPRESS_WARNINGS NOSTRIP
  bindings/checkpoints.cpp bindings/config.cpp bindings/engine.cpp bindings/exports.cpp
  bindings/handle.cpp bindings/hooks.cpp bindings/imports.cpp bindings/interrupts.cpp
  bindings/module.cpp bindings/sizing.cpp bindings/tensors.cpp)
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD OFF)
target_link_libraries(_native PRIVATE shardline::shardline)
# Hides the symbols of the static CUDA runtime, so that they do not conflict with torch's.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)

if(SKBUILD)
  install(TARGETS _native DESTINATION shardline)
else()
  # In the source tree, so that the package can be imported without installation.
  set_target_properties(_native PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/shardline)
endif()
