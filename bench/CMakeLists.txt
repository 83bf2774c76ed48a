# One program per file, built on request: `cmake --build build --target bench_NAME`.
file(GLOB benchmarks CONFIGURE_DEPENDS *.cpp kernels/*.cpp)
foreach(source ${benchmarks})
  cmake_path(GET source STEM name)
  add_executable(bench_${name} EXCLUDE_FROM_ALL ${source})
  target_link_libraries(bench_${name} PRIVATE blockdraft)
  target_precompile_headers(bench_${name} REUSE_FROM blockdraft_engine)
  target_compile_options(bench_${name} PRIVATE -fPIC) # as the precompiled header was
endforeach()
