# libFuzzer executables for the parsers of user input. `make fuzz` builds and runs them.
set(sanitizers address,undefined)
add_compile_options(-O1 -gline-tables-only -fsanitize=${sanitizers},fuzzer-no-link
  -fno-sanitize-recover=all)
add_link_options(-fsanitize=${sanitizers},fuzzer)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
  ${PROJECT_SOURCE_DIR}/engine/config/*.cpp)
list(APPEND sources base/bytes.cpp base/dtype.cpp base/error.cpp base/hash.cpp base/paths.cpp
  base/strings.cpp engine/checkpoint/export/layout_format.cpp engine/checkpoint/format/manifest.cpp
  engine/checkpoint/format/safetensors.cpp engine/checkpoint/import/detection.cpp
  engine/checkpoint/io/files.cpp engine/swap/file.cpp)
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/)
add_library(parsers STATIC ${sources})
target_include_directories(parsers PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(parsers PUBLIC fmt::fmt nlohmann_json::nlohmann_json xxhash::xxhash yaml::yaml)

foreach(name IN ITEMS config manifest header)
  add_executable(fuzz_${name} ${name}.cpp)
  target_link_libraries(fuzz_${name} PRIVATE parsers)
endforeach()
