# libFuzzer targets, in a build folder of their own that uses Clang: see `make fuzz`.
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang" OR CMAKE_CXX_COMPILER_VERSION VERSION_LESS 18)
  message(FATAL_ERROR "The fuzzers need Clang 18 or newer, and ${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_VERSION}. "
                      "On Debian, install clang-19, libclang-rt-19-dev and lld, and run `make fuzz FUZZ_CXX=clang++-19`.")
endif()

# Only the parsers are compiled. Their files also hold model code, which never runs and is left unresolved.
set(parsers base/files base/json base/safetensors drafter/config drafter/io/* drafter/variants/* drafter/weights
            kernels/tuner target/config target/families/* target/formats/fp8_blocks target/formats/quantisation
            target/layers/rotary train/checkpoint/checkpoint)
list(TRANSFORM parsers REPLACE ".+" "${PROJECT_SOURCE_DIR}/src/\\0.cpp")
file(GLOB parsers CONFIGURE_DEPENDS ${parsers})

add_library(fuzzed STATIC ${parsers})
target_include_directories(fuzzed PUBLIC ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(fuzzed PUBLIC blockdraft_dependencies)
target_compile_definitions(fuzzed PUBLIC _GLIBCXX_ASSERTIONS)
target_compile_options(fuzzed PUBLIC -O0 -gline-tables-only -ffunction-sections -fdata-sections
  -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all
  -fclang-abi-compat=17)  # later versions mangle some of torch's templates unlike GCC
target_link_options(fuzzed PUBLIC -fsanitize=fuzzer,address,undefined
  LINKER:--gc-sections,--unresolved-symbols=ignore-all,-z,lazy)

add_library(fuzz_entry OBJECT entry.cpp)
target_link_libraries(fuzz_entry PUBLIC fuzzed)

add_custom_target(fuzzers)
foreach(name checkpoint configs safetensors tuner_cache)
  add_executable(fuzz_${name} ${name}.cpp)
  target_link_libraries(fuzz_${name} PRIVATE fuzz_entry)
  add_dependencies(fuzzers fuzz_${name})
endforeach()
