# LibTorch and nlohmann/json, both from the Python environment. Torch's own CMake package is not used, because it
# demands a CUDA toolkit even for a CPU build.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)

function(find_python_package name result)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0], end='')"
    OUTPUT_VARIABLE folder RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "The Python package ${name} is not installed for ${Python_EXECUTABLE}")
  endif()
  set(${result} ${folder} PARENT_SCOPE)
endfunction()

find_python_package(torch TORCH_FOLDER)
find_python_package(nlohmann_json JSON_FOLDER)

add_library(blockdraft_dependencies INTERFACE)
target_include_directories(blockdraft_dependencies SYSTEM INTERFACE
  $<BUILD_INTERFACE:${TORCH_FOLDER}/include> $<BUILD_INTERFACE:${JSON_FOLDER}/include>)
target_link_libraries(blockdraft_dependencies INTERFACE
  ${TORCH_FOLDER}/lib/libtorch_cpu.so ${TORCH_FOLDER}/lib/libc10.so Threads::Threads)
