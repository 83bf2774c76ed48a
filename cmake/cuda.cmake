# The kernel library, where there is an nvcc and torch was built for CUDA.
include(CheckLanguage)
if(BLOCKDRAFT_CUDA)
  check_language(CUDA)
endif()
if(NOT BLOCKDRAFT_CUDA OR NOT CMAKE_CUDA_COMPILER OR NOT EXISTS ${TORCH_FOLDER}/lib/libtorch_cuda.so)
  message(STATUS "blockdraft: building for the CPU only")
  return()
endif()

# CUDAARCHS if set, else the cards of this machine, else every supported architecture.
if(NOT "$ENV{CUDAARCHS}" STREQUAL "")
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}" CACHE STRING "CUDA architectures" FORCE)
elseif(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE cards RESULT_VARIABLE no_cards ERROR_QUIET)
  set(CMAKE_CUDA_ARCHITECTURES 80 89 90 100 120)
  if(NOT no_cards)
    string(REPLACE "." "" cards "${cards}")
    string(REGEX MATCHALL "[0-9]+" CMAKE_CUDA_ARCHITECTURES "${cards}")
    list(REMOVE_DUPLICATES CMAKE_CUDA_ARCHITECTURES)
  endif()
endif()
find_package(CUDAToolkit REQUIRED)
set(wheel_libraries ${TORCH_FOLDER}/../nvidia/cu13/lib)
if(NOT CUDAToolkit_VERSION_MAJOR EQUAL 13 OR NOT EXISTS ${wheel_libraries}/libcudart.so.13)
  message(FATAL_ERROR "The kernels need nvcc 13 (this is ${CUDAToolkit_VERSION}) and the CUDA 13 wheel of torch, which "
                      "is PyPI's. For a build without them, set CMAKE_ARGS=-DBLOCKDRAFT_CUDA=OFF.")
endif()
enable_language(CUDA)
string(REGEX MATCHALL "[0-9]+" BUILT_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
list(JOIN BUILT_ARCHITECTURES "," BUILT_ARCHITECTURES)
list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90$" "90a") # wgmma needs the suffix
list(TRANSFORM CMAKE_CUDA_ARCHITECTURES APPEND "-real" REGEX "^[0-9]+a?$")
message(STATUS "blockdraft: building kernels for ${CMAKE_CUDA_ARCHITECTURES}")

file(GLOB_RECURSE KERNEL_SOURCES CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/kernels/*.cu)
add_library(blockdraft_kernels STATIC ${KERNEL_SOURCES})
target_include_directories(blockdraft_kernels PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(blockdraft_kernels PRIVATE --expt-relaxed-constexpr -lineinfo)
set_target_properties(blockdraft_kernels PROPERTIES CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY None)

# CUDA's libraries are those that the torch wheel loads, so that one copy of each is in the process.
target_compile_definitions(blockdraft_dependencies INTERFACE BLOCKDRAFT_CUDA)
target_include_directories(blockdraft_dependencies SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(blockdraft_dependencies INTERFACE
  ${TORCH_FOLDER}/lib/libtorch_cuda.so ${TORCH_FOLDER}/lib/libc10_cuda.so
  ${wheel_libraries}/libcudart.so.13 ${wheel_libraries}/libcublasLt.so.13)
target_link_libraries(blockdraft_kernels PRIVATE ${wheel_libraries}/libcudart.so.13)
