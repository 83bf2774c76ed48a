# Precompiled headers and ccache, set up so that checkouts share their objects.
find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE} base_dir=${PROJECT_SOURCE_DIR} pch_external_checksum=true
      sloppiness=pch_defines,time_macros,include_file_mtime,include_file_ctime)
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()

# For third-party headers only. GCC never writes the same precompiled header twice, so ccache is given the versions of
# what is in it to hash instead.
function(precompile_library_headers target)
  target_precompile_headers(${target} PRIVATE ${ARGN})
  file(SHA256 ${TORCH_FOLDER}/version.py torch)
  file(SHA256 ${JSON_FOLDER}/include/nlohmann/json.hpp json)
  file(CONFIGURE OUTPUT CMakeFiles/${target}.dir/cmake_pch.hxx.gch.sum CONTENT "${ARGN} ${torch} ${json} ${GTest_VERSION}")
endfunction()
