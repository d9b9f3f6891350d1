cmake_minimum_required(VERSION 3.22)
project(tsubu VERSION 0.1.0 LANGUAGES CXX)

set(TSUBU_BACKENDS cpu CACHE STRING "Any of cpu, openvino, cuda and tensorrt, as a list or with commas")
option(TSUBU_EXAMPLE "Build tsubu-generate" ON)
option(TSUBU_PICTURE_FILES "Let tsubu-generate read PNG, JPEG and WebP" OFF)
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

find_package(ICU 70 REQUIRED COMPONENTS uc i18n)
find_package(PNG REQUIRED)
find_package(simdjson REQUIRED)
find_package(Threads REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
find_library(XXHASH_LIBRARY xxhash REQUIRED)

# Both runtimes take the contract of bundle format 1 from this file.
set(format_1 ${PROJECT_SOURCE_DIR}/../tsubu_runtime/bundle/format1.json)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${format_1})
file(READ ${format_1} FORMAT_1_JSON)
configure_file(cmake/format1.hpp.in generated/format1.hpp @ONLY)

add_library(tsubu SHARED
  src/bundle/bundle.cpp src/bundle/contract.cpp src/bundle/contract_reader.cpp src/bundle/files.cpp
  src/bundle/manifest.cpp src/bundle/versions.cpp
  src/text/bpe.cpp src/text/tokenizer.cpp src/text/unicode.cpp
  src/request/edit.cpp src/request/job.cpp src/request/raster.cpp
  src/sampling/loop.cpp src/sampling/masks.cpp src/sampling/patches.cpp src/sampling/probes.cpp src/sampling/rows.cpp
  src/sampling/selection.cpp src/sampling/stages.cpp
  src/api.cpp src/cache.cpp src/cores.cpp src/pipeline.cpp src/png.cpp src/backends/backend.cpp)
add_library(tsubu::tsubu ALIAS tsubu)
set_target_properties(tsubu PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR} CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
target_compile_features(tsubu PRIVATE cxx_std_20)
target_compile_definitions(tsubu PRIVATE TSUBU_VERSION="${PROJECT_VERSION}")
# A fused multiply-add would round the noise and the size features differently from Python.
target_compile_options(tsubu PRIVATE -Wall -Wextra -ffp-contract=off -fno-math-errno)
target_include_directories(tsubu
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE src ${PROJECT_BINARY_DIR}/generated)
target_include_directories(tsubu SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_libraries(tsubu PRIVATE
  ICU::uc ICU::i18n PNG::PNG simdjson::simdjson ${XXHASH_LIBRARY} Threads::Threads ${CMAKE_DL_LIBS})
# The dependencies may want a newer libstdc++ than a program's compiler links with. It lies beside them at run time.
target_link_options(tsubu
  PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/tsubu.map LINKER:-z,nodelete
  INTERFACE LINKER:--allow-shlib-undefined)
include(cmake/backends.cmake)

install(TARGETS tsubu EXPORT tsubu)
install(DIRECTORY include/tsubu TYPE INCLUDE)
install(EXPORT tsubu NAMESPACE tsubu:: FILE tsubuConfig.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/tsubu)
write_basic_package_version_file(tsubuConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/tsubuConfigVersion.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/tsubu)

if(TSUBU_EXAMPLE)
  find_package(CLI11 REQUIRED)
  add_subdirectory(examples/pictures)
  add_executable(tsubu-generate examples/generate.cpp)
  target_compile_features(tsubu-generate PRIVATE cxx_std_17)
  target_compile_options(tsubu-generate PRIVATE -Wall -Wextra -O0)  # it only reads arguments, and compiles faster so
  target_link_libraries(tsubu-generate PRIVATE tsubu::tsubu pictures CLI11::CLI11)
  install(TARGETS tsubu-generate)
endif()
