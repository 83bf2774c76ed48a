# Finds an nvcc, and the architectures to compile for. It defines only functions, so that scripts can test them.

# From nvidia-smi's list of compute capabilities. Cards below sm_80, such as one that only drives a display, cannot
# compile the kernels and are left out. If none remains, the result is every supported architecture.
function(architectures_of_cards listed result)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" cards "${listed}")
  list(TRANSFORM cards REPLACE "\\." "")
  list(FILTER cards EXCLUDE REGEX "^[0-7][0-9]$")
  list(REMOVE_DUPLICATES cards)
  if(NOT cards)
    set(cards 80 89 90 100 120)
  endif()
  set(${result} ${cards} PARENT_SCOPE)
endfunction()

function(is_nvcc_13 result program)
  execute_process(COMMAND ${program} --version OUTPUT_VARIABLE version ERROR_QUIET)
  if(NOT version MATCHES "release 13\\.")
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

# Sets CMAKE_CUDA_COMPILER, unless the user has: to the nvcc 13 on the PATH, or else to that of NVIDIA's wheels.
function(find_nvcc wheels)
  if(NOT CMAKE_CUDA_COMPILER AND NOT "$ENV{CUDACXX}" STREQUAL "")
    set(CMAKE_CUDA_COMPILER "$ENV{CUDACXX}" CACHE FILEPATH "CUDA compiler" FORCE)
  endif()
  find_program(CMAKE_CUDA_COMPILER nvcc PATHS ENV CUDA_PATH ${wheels} PATH_SUFFIXES bin NO_CMAKE_SYSTEM_PATH
               VALIDATOR is_nvcc_13)
  if(NOT CMAKE_CUDA_COMPILER)
    message(FATAL_ERROR "The kernels need nvcc 13, and there is none on the PATH or beside torch. To install NVIDIA's, "
                        "run: pip install torch 'cuda-toolkit[nvcc,cccl,crt,nvvm]'\n"
                        "For a build without kernels, set CMAKE_ARGS=-DBLOCKDRAFT_CUDA=OFF.")
  endif()
endfunction()
