cmake_minimum_required(VERSION 3.25)
project(blockdraft VERSION 0.1.0 LANGUAGES CXX)

option(BLOCKDRAFT_CUDA "Build the CUDA kernels if nvcc is found" ON)
option(BLOCKDRAFT_TESTS "Build the C++ tests" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

include(cmake/dependencies.cmake)
include(cmake/compile_cache.cmake)
include(cmake/cuda.cmake)

file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS src/*.cpp)
add_library(blockdraft_engine STATIC ${engine_sources})
target_include_directories(blockdraft_engine PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>)
target_link_libraries(blockdraft_engine PUBLIC blockdraft_dependencies)
set_source_files_properties(src/ops/backend.cpp PROPERTIES COMPILE_DEFINITIONS BLOCKDRAFT_VERSION="${PROJECT_VERSION}")
set_source_files_properties(src/ops/architectures.cpp PROPERTIES
  COMPILE_DEFINITIONS BLOCKDRAFT_ARCHITECTURES=${BUILT_ARCHITECTURES})
precompile_library_headers(blockdraft_engine <ATen/ATen.h> <nlohmann/json.hpp> <filesystem>)

# The engine leaves its kernels undefined, so that tests can link emulated ones in their place.
add_library(blockdraft INTERFACE)
target_link_libraries(blockdraft INTERFACE blockdraft_engine $<TARGET_NAME_IF_EXISTS:blockdraft_kernels>)

include(cmake/package.cmake)
add_subdirectory(python)
if(BLOCKDRAFT_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
