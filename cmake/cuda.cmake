# The kernel library. It is left out only on request, or where neither torch nor the machine has any use for it.
include(${CMAKE_CURRENT_LIST_DIR}/cuda_toolchain.cmake)
if(NOT BLOCKDRAFT_CUDA)
  message(STATUS "blockdraft: building for the CPU only")
  return()
endif()

execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                OUTPUT_VARIABLE cards RESULT_VARIABLE no_cards ERROR_QUIET)
if(no_cards)
  set(cards "")
  if(NOT EXISTS ${TORCH_FOLDER}/lib/libtorch_cuda.so)
    message(WARNING "blockdraft: building for the CPU only, as this torch has no CUDA and this machine no GPU")
    return()
  endif()
endif()
set(wheel_libraries ${TORCH_FOLDER}/../nvidia/cu13/lib)
if(NOT EXISTS ${TORCH_FOLDER}/lib/libtorch_cuda.so OR NOT EXISTS ${wheel_libraries}/libcudart.so.13)
  message(FATAL_ERROR "The kernels need the CUDA 13 wheel of torch, which is PyPI's. For a build without them, set "
                      "CMAKE_ARGS=-DBLOCKDRAFT_CUDA=OFF.")
endif()

# CUDAARCHS if set, else the cards of this machine, else every supported architecture.
if(NOT "$ENV{CUDAARCHS}" STREQUAL "")
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}" CACHE STRING "CUDA architectures" FORCE)
elseif(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  architectures_of_cards("${cards}" CMAKE_CUDA_ARCHITECTURES)
endif()

cmake_path(SET wheels NORMALIZE ${TORCH_FOLDER}/../nvidia/cu13)
find_nvcc(${wheels})
cmake_path(IS_PREFIX wheels ${CMAKE_CUDA_COMPILER} NORMALIZE nvcc_is_from_wheels)
if(nvcc_is_from_wheels)
  # The wheels have no libcudart.so, by which CMake knows a toolkit, and nvcc looks for their libraries in lib64/.
  set(CUDAToolkit_INCLUDE_DIRS ${wheels}/include ${wheels}/include/cccl)
  string(APPEND CMAKE_CUDA_FLAGS_INIT " -L\"${wheels}/lib\"")
  enable_language(CUDA)
else()
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
endif()
if(NOT CMAKE_CUDA_COMPILER_VERSION MATCHES "^13\\.")
  message(FATAL_ERROR "The kernels need nvcc 13, and ${CMAKE_CUDA_COMPILER} is ${CMAKE_CUDA_COMPILER_VERSION}.")
endif()
string(REGEX MATCHALL "[0-9]+" BUILT_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
list(JOIN BUILT_ARCHITECTURES "," BUILT_ARCHITECTURES)
list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90(-real)?$" "90a") # wgmma needs the suffix
list(TRANSFORM CMAKE_CUDA_ARCHITECTURES APPEND "-real" REGEX "^[0-9]+a?$")
message(STATUS "blockdraft: building kernels for ${CMAKE_CUDA_ARCHITECTURES} with ${CMAKE_CUDA_COMPILER}")

file(GLOB_RECURSE KERNEL_SOURCES CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/kernels/*.cu)
add_library(blockdraft_kernels STATIC ${KERNEL_SOURCES})
target_include_directories(blockdraft_kernels PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(blockdraft_kernels PRIVATE --expt-relaxed-constexpr -lineinfo)
set_target_properties(blockdraft_kernels PROPERTIES CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY None)

# CUDA's libraries are those that the torch wheel loads, so that one copy of each is in the process.
target_compile_definitions(blockdraft_dependencies INTERFACE BLOCKDRAFT_CUDA)
target_include_directories(blockdraft_dependencies SYSTEM INTERFACE "$<BUILD_INTERFACE:${CUDAToolkit_INCLUDE_DIRS}>")
target_link_libraries(blockdraft_dependencies INTERFACE
  ${TORCH_FOLDER}/lib/libtorch_cuda.so ${TORCH_FOLDER}/lib/libc10_cuda.so
  ${wheel_libraries}/libcudart.so.13 ${wheel_libraries}/libcublasLt.so.13)
target_link_libraries(blockdraft_kernels PRIVATE ${wheel_libraries}/libcudart.so.13)
