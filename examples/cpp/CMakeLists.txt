cmake_minimum_required(VERSION 3.25)
project(train_from_rows LANGUAGES CXX)

find_package(blockdraft 0.1 REQUIRED)
add_executable(train_from_rows train_from_rows.cpp)
target_link_libraries(train_from_rows PRIVATE blockdraft::blockdraft)
