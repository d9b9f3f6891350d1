# A project of its own, which knows libtsubu only as installed.
cmake_minimum_required(VERSION 3.16)
project(consumer C CXX)
find_package(tsubu 0.1 REQUIRED)
find_package(Threads REQUIRED)

set(CMAKE_C_STANDARD 99)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_NO_SYSTEM_FROM_IMPORTED ON)  # so that the warnings cover its headers
add_compile_options(-Wall -Wextra -Wpedantic -Wconversion -Wshadow -Werror)

add_executable(driver driver.cpp)
target_link_libraries(driver tsubu::tsubu Threads::Threads)
add_executable(forks forks.c)
target_link_libraries(forks tsubu::tsubu)
add_executable(contract contract.c)
target_link_libraries(contract tsubu::tsubu)
