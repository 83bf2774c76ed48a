# The kernels' own sources, built for the CPU, and the tests linked to them. The headers in kernels/ replace those of
# the same name in src/kernels/.
if(NOT TARGET blockdraft_kernels OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  return()
endif()

set_source_files_properties(${KERNEL_SOURCES} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -O1)
list(FILTER KERNEL_SOURCES EXCLUDE REGEX "/launch\\.cu$")

# A library of its own, so that its thread-local storage is exactly the kernels' __shared__ variables.
add_library(emulated_kernels SHARED ${KERNEL_SOURCES} scheduler.cpp ptx.cpp)
set_target_properties(emulated_kernels PROPERTIES CXX_VISIBILITY_PRESET default)
target_include_directories(emulated_kernels PRIVATE . ${PROJECT_SOURCE_DIR}/src)
target_include_directories(emulated_kernels SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_compile_options(emulated_kernels PRIVATE
  -fno-strict-aliasing -fno-semantic-interposition -ftls-model=initial-exec -Wno-unknown-pragmas -Wno-sign-compare
  -fsanitize=alignment -fsanitize-undefined-trap-on-error) # a misaligned access faults, as it does on a GPU

add_executable(emulated_tests)
target_link_libraries(emulated_tests PRIVATE test_objects emulated_kernels)
add_test(NAME emulated_kernels COMMAND emulated_tests --gtest_filter=*Kernel*)

# A program of its own, because it replaces one of the library's kernels.
add_executable(wrong_kernel_test wrong_kernel.cpp)
target_link_libraries(wrong_kernel_test PRIVATE blockdraft_engine emulated_kernels GTest::gtest_main)
add_test(NAME wrong_kernel COMMAND wrong_kernel_test)
