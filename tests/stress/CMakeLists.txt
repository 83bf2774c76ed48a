# What threads share, under ThreadSanitizer. It has no LibTorch in it, which is not built for that.
set(sources base/worker_threads.cpp base/files.cpp base/json.cpp kernels/tuner.cpp)
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/src/)
add_executable(stress_tests threads_test.cpp ${sources})
target_include_directories(stress_tests PRIVATE .. ${PROJECT_SOURCE_DIR}/src)
target_include_directories(stress_tests SYSTEM PRIVATE ${JSON_FOLDER}/include)
target_compile_options(stress_tests PRIVATE -fsanitize=thread -O1)
target_link_options(stress_tests PRIVATE -fsanitize=thread)
target_link_libraries(stress_tests PRIVATE GTest::gtest_main Threads::Threads)

# Older sanitizers cannot cope with the address randomisation of newer kernels.
execute_process(COMMAND setarch -R true RESULT_VARIABLE refused ERROR_QUIET)
add_test(NAME stress COMMAND "$<$<NOT:$<BOOL:${refused}>>:setarch;-R>" $<TARGET_FILE:stress_tests> COMMAND_EXPAND_LISTS)
