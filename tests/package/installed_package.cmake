# An outside project finds the installed package, even after a move, and trains with it.
function(run)
  execute_process(COMMAND ${ARGN} WORKING_DIRECTORY ${SCRATCH} COMMAND_ERROR_IS_FATAL ANY
    OUTPUT_VARIABLE output ECHO_OUTPUT_VARIABLE)
  set(output "${output}" PARENT_SCOPE)
endfunction()

file(REMOVE_RECURSE ${SCRATCH})
file(COPY ${CMAKE_CURRENT_LIST_DIR}/consumer/ ${SOURCE}/examples/train_mlp.cpp
  DESTINATION ${SCRATCH}/source)
run(${CMAKE_COMMAND} --install ${BUILD} --prefix ${SCRATCH}/installed)
file(RENAME ${SCRATCH}/installed ${SCRATCH}/moved)

file(GLOB_RECURSE scripts ${SCRATCH}/moved/*.cmake)
foreach(script IN LISTS scripts)
  file(READ ${script} text)
  string(FIND "${text}" ${SOURCE} position)
  if(position GREATER -1)
    message(FATAL_ERROR "${script} refers to the checkout.")
  endif()
endforeach()

file(GLOB_RECURSE headers ${SCRATCH}/moved/*.h)
list(LENGTH headers header_count)
if(header_count GREATER 15)
  message(FATAL_ERROR "Expected at most 15 installed headers, got ${header_count}.")
endif()

list(JOIN PREFIXES : prefixes)
set(ENV{CMAKE_PREFIX_PATH} "${SCRATCH}/moved:${prefixes}:$ENV{CMAKE_PREFIX_PATH}")
run(${CMAKE_COMMAND} -S source -B build)
run(${CMAKE_COMMAND} --build build)
run(build/train_mlp)

string(REGEX MATCHALL "loss [0-9.]+" losses "${output}")
list(GET losses -1 last)
if(NOT last MATCHES "^loss 0\\.0")
  message(FATAL_ERROR "The program did not train: it ended with ${last}.")
endif()
file(REMOVE_RECURSE ${SCRATCH})
