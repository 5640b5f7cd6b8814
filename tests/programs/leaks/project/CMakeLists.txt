# A project with one test for each of ctest, cargo and pytest. Each leaks if LEAK is not empty.
cmake_minimum_required(VERSION 3.16)
project(names C)
set(CMAKE_BUILD_TYPE Debug)
enable_testing()
add_library(names SHARED names.c)
add_executable(test_names test_names.c)
target_link_libraries(test_names names)
add_test(NAME names COMMAND test_names)
