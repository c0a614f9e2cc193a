# Each test is the script of its name, which runs CMake in a new temporary directory.
function(shardline_package_test name)
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND}
    -DSOURCE=${PROJECT_SOURCE_DIR} -DBUILD=${PROJECT_BINARY_DIR}
    -DSCRATCH=${CMAKE_CURRENT_BINARY_DIR}/${name} "-DPREFIXES=${CMAKE_PREFIX_PATH}"
    -P ${CMAKE_CURRENT_SOURCE_DIR}/${name}.cmake)
  set_tests_properties(${name} PROPERTIES TIMEOUT 300 ENVIRONMENT
    "CXX=${CMAKE_CXX_COMPILER};CXXFLAGS=${CMAKE_CXX_FLAGS};CMAKE_GENERATOR=${CMAKE_GENERATOR};CUDAToolkit_ROOT=${CUDAToolkit_BIN_DIR}")
endfunction()

if(shardline_installs)
  shardline_package_test(installed_package)
endif()
shardline_package_test(missing_libraries)
