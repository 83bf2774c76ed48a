# libFuzzer targets, in a build folder of their own that uses Clang: see `make fuzz`.
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang" OR CMAKE_CXX_COMPILER_VERSION VERSION_LESS 18)
  message(FATAL_ERROR "The fuzzers need Clang 18 or newer, and ${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_VERSION}. "
                      "On Debian, install clang-19, libclang-rt-19-dev and lld, and run `make fuzz FUZZ_CXX=clang++-19`.")
endif()

# The whole engine is built with the sanitizers, so a parser's code may live in any of its files.
target_compile_definitions(blockdraft_engine PUBLIC _GLIBCXX_ASSERTIONS)
target_compile_options(blockdraft_engine PUBLIC -O0 -gline-tables-only -ffunction-sections -fdata-sections
  -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all
  -fclang-abi-compat=17)  # later versions mangle some of torch's templates unlike GCC

add_library(fuzz_entry OBJECT entry.cpp)
target_include_directories(fuzz_entry PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(fuzz_entry PUBLIC blockdraft)
target_link_options(fuzz_entry PUBLIC -fsanitize=fuzzer,address,undefined LINKER:--gc-sections)

add_custom_target(fuzzers)
foreach(name checkpoint configs safetensors tuner_cache)
  add_executable(fuzz_${name} ${name}.cpp)
  target_link_libraries(fuzz_${name} PRIVATE fuzz_entry)
  add_dependencies(fuzzers fuzz_${name})
endforeach()
