# What the sanitized build has beside the library.
include(${CMAKE_CURRENT_LIST_DIR}/fake_gpu/targets.cmake)

set(TSUBU_PICTURE_FILES ON)
add_subdirectory(examples/pictures)
add_executable(read-picture ${CMAKE_CURRENT_LIST_DIR}/read_picture.cpp)
target_link_libraries(read-picture pictures)
