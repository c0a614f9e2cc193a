# Where no library is found, one error names every package, and packages.txt holds them all.
file(REMOVE_RECURSE ${SCRATCH})
execute_process(COMMAND ${CMAKE_COMMAND} -S ${SOURCE} -B ${SCRATCH}
  -DCMAKE_FIND_ROOT_PATH=${SCRATCH} -DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY
  RESULT_VARIABLE status OUTPUT_QUIET ERROR_VARIABLE error)
if(status EQUAL 0 OR NOT error MATCHES "apt-get install ([^\n]*libgloo-dev[^\n]*libaio-dev[^\n]*)")
  message(FATAL_ERROR "The error does not name the packages:\n${error}")
endif()

separate_arguments(unlisted UNIX_COMMAND "${CMAKE_MATCH_1}")
file(STRINGS ${SOURCE}/packages.txt listed)
list(REMOVE_ITEM unlisted ${listed})
if(unlisted)
  message(FATAL_ERROR "Add ${unlisted} to packages.txt.")
endif()
file(REMOVE_RECURSE ${SCRATCH})
