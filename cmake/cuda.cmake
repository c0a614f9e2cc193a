# CUDA is used if nvcc is found, unless SHARDLINE_CUDA says otherwise. The runtime is linked
# statically and NCCL is loaded on demand, so the result also runs without a GPU or a driver.
include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  set(found_cuda ON)
endif()
option(SHARDLINE_CUDA "Build the CUDA back end" ${found_cuda})
if(NOT SHARDLINE_CUDA)
  return()
endif()

# Code for Turing to Hopper, and PTX that the driver compiles for anything newer.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
endif()
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "Shardline needs CUDA 12 or newer. Upgrade, or pass -DSHARDLINE_CUDA=OFF.")
endif()
string(APPEND CMAKE_CUDA_FLAGS " -std=c++20")  # CMAKE_CUDA_STANDARD knows it only from 3.25.2.
set(CMAKE_CUDA_RUNTIME_LIBRARY None)  # The layers that need it name it.
find_package(CUDAToolkit REQUIRED)

# torch's own dependencies include this header.
if(Python_EXECUTABLE)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import nvidia.nccl as n; print(list(n.__path__)[0])"
    OUTPUT_VARIABLE nccl_wheel OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
find_path(NCCL_INCLUDE_DIR nccl.h PATHS ${CUDAToolkit_INCLUDE_DIRS} ${nccl_wheel}/include)
if(NOT NCCL_INCLUDE_DIR)
  message(FATAL_ERROR "nccl.h was not found. Install libnccl-dev, set NCCL_INCLUDE_DIR, or pass "
                      "-DSHARDLINE_CUDA=OFF.")
endif()
