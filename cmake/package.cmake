# What `cmake --install` gives: the layers, the public headers, and the files for find_package(shardline).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# A wheel holds only the Python module, and an enclosing project installs only its own files.
set(shardline_installs OFF)
if(PROJECT_IS_TOP_LEVEL AND NOT SKBUILD)
  set(shardline_installs ON)
endif()

# The public API. These include no other header of the project.
set(shardline_public_headers
  accelerator/accelerator.h
  base/bytes.h
  base/dtype.h
  base/error.h
  base/tensor_view.h
  base/tier.h
  comm/process_group.h
  engine/checkpoint/checkpoint.h
  engine/config/config.h
  engine/data_parallel.h
  engine/engine.h
  engine/model.h
  engine/reducer/comm_hook.h
  engine/reducer/grad_bucket.h
  engine/step_report.h)

function(shardline_install_layer name)
  if(NOT shardline_installs)
    return()
  endif()
  string(REGEX REPLACE "^engine$" shardline export_name ${name})
  set_target_properties(shardline_${name} PROPERTIES EXPORT_NAME ${export_name})
  install(TARGETS shardline_${name} EXPORT shardline
    INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/shardline)
endfunction()

if(shardline_installs)
  foreach(header IN LISTS shardline_public_headers)
    get_filename_component(directory ${header} DIRECTORY)
    install(FILES ${header} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/shardline/${directory})
  endforeach()
  set(destination ${CMAKE_INSTALL_LIBDIR}/cmake/shardline)
  set(config ${PROJECT_BINARY_DIR}/package/shardline-config)
  configure_file(cmake/shardline-config.cmake.in ${config}.cmake @ONLY)
  write_basic_package_version_file(${config}-version.cmake COMPATIBILITY SameMinorVersion)
  install(FILES ${config}.cmake ${config}-version.cmake cmake/dependencies.cmake
    DESTINATION ${destination})
  install(EXPORT shardline NAMESPACE shardline:: FILE targets.cmake DESTINATION ${destination})
  install(FILES LICENSE TYPE DOC)
endif()
