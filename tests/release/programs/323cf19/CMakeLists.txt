# What users of release 323cf19 could write. Each program includes one public header, which must give it every name.
# Do not update these to new names: they must build as they are.
cmake_minimum_required(VERSION 3.25)
project(release_users LANGUAGES CXX)

find_package(blockdraft 0.1 REQUIRED)
foreach(program train replies decode)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE blockdraft::blockdraft)
  target_compile_options(${program} PRIVATE -O0 -UNDEBUG)
endforeach()
