shardline_layer(ops
  SOURCES jobs.cpp cpu/accumulate.cpp cpu/adam.cpp cpu/kernels.cpp cpu/state.cpp cpu/thread_pool.cpp
    compression.cpp cpu/compression.cpp cpu/low_rank.cpp cpu/quantizer.cpp
  USES accelerator
  PRIVATE hwy::hwy TBB::tbb)
# Highway has a source include itself once for each SIMD target.
set_target_properties(shardline_ops PROPERTIES UNITY_BUILD OFF)

# AVX-512, AVX2, NEON and portable C++ remain. The others have no fp16 or no fixed vector width.
target_compile_options(shardline_ops PUBLIC
  "$<BUILD_INTERFACE:$<$<COMPILE_LANGUAGE:CXX>:-DHWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)>>")

if(SHARDLINE_CUDA)
  target_sources(shardline_ops PRIVATE cuda/compression.cpp cuda/entry_points.cu cuda/kernels.cpp)
  target_link_libraries(shardline_ops PRIVATE CUDA::cudart_static)
  # The first four flags make results bitwise equal to the CPU's. The last makes a register spill
  # or a local array an error.
  set_source_files_properties(cuda/entry_points.cu PROPERTIES COMPILE_OPTIONS
    "--fmad=false;--ftz=true;--prec-div=true;--prec-sqrt=true;--expt-relaxed-constexpr;-Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error")
else()
  target_sources(shardline_ops PRIVATE cuda/stub.cpp)
endif()
