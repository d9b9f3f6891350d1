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

# The first release's examples with today's headers, and its C example and contract with its own header.
add_executable(example-c first_release/example.c)
add_executable(example-cpp first_release/example.cpp)
add_executable(old-example-c first_release/example.c)
add_executable(old-contract contract.c)
target_compile_options(example-cpp PRIVATE -Wno-unused-parameter)
foreach(program example-c example-cpp old-example-c old-contract)
  target_link_libraries(${program} tsubu::tsubu)
endforeach()
foreach(program old-example-c old-contract)
  target_include_directories(${program} BEFORE PRIVATE first_release)
endforeach()
