# Adds the back ends in TSUBU_BACKENDS to the library.
string(REPLACE "," ";" backends "${TSUBU_BACKENDS}")
if(NOT backends MATCHES "^(cpu|openvino|cuda|tensorrt)(;(cpu|openvino|cuda|tensorrt))*$")
  message(FATAL_ERROR "TSUBU_BACKENDS is '${TSUBU_BACKENDS}'; choose from cpu, openvino, cuda and tensorrt")
endif()
foreach(backend IN LISTS backends)
  string(TOUPPER ${backend} macro)
  target_sources(tsubu PRIVATE src/backends/${backend}.cpp)
  target_compile_definitions(tsubu PRIVATE TSUBU_${macro})
endforeach()

list(PREPEND CMAKE_PREFIX_PATH ${ONNXRUNTIME_ROOT} ${OPENVINO_ROOT} ${TENSORRT_ROOT})

# For a library that is opened at run time, only its folder is recorded, ahead of any that holds another copy.
function(tsubu_open_at_run_time library)
  cmake_path(GET library PARENT_PATH folder)
  get_target_property(folders tsubu INSTALL_RPATH)
  set_property(TARGET tsubu APPEND PROPERTY BUILD_RPATH ${folder})
  set_property(TARGET tsubu PROPERTY INSTALL_RPATH ${folder} ${folders})
endfunction()

if(backends MATCHES "openvino")
  find_library(OPENVINO_LIBRARY openvino_c REQUIRED PATH_SUFFIXES runtime/lib/intel64)
  target_sources(tsubu PRIVATE
    src/backends/split.cpp src/backends/openvino/compiler.cpp src/backends/openvino/lanes.cpp
    src/backends/openvino/model.cpp src/backends/openvino/runtime.cpp src/backends/openvino/step.cpp
    src/backends/openvino/weights.cpp)
  tsubu_open_at_run_time(${OPENVINO_LIBRARY})
endif()

if(backends MATCHES "cpu|cuda")
  find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_cxx_api.h REQUIRED PATH_SUFFIXES onnxruntime onnxruntime/core/session)
  find_library(ONNXRUNTIME_LIBRARY onnxruntime REQUIRED)
  target_sources(tsubu PRIVATE src/backends/session.cpp)
  target_include_directories(tsubu SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
  tsubu_open_at_run_time(${ONNXRUNTIME_LIBRARY})
endif()

if(backends MATCHES "cuda|tensorrt")
  if(NOT TARGET CUDA::cudart_static)
    find_package(CUDAToolkit 12 REQUIRED)
  endif()
  target_sources(tsubu PRIVATE src/backends/device.cpp src/backends/gpu.cpp)
  target_link_libraries(tsubu PRIVATE CUDA::cudart_static)
endif()

if(backends MATCHES "tensorrt")
  if(NOT TARGET TensorRT::TensorRT)
    find_path(TENSORRT_INCLUDE_DIR NvInferRuntime.h REQUIRED)
    find_library(TENSORRT_LIBRARY NAMES nvinfer tensorrt_rtx NAMES_PER_DIR REQUIRED)
    add_library(TensorRT::TensorRT UNKNOWN IMPORTED)
    set_target_properties(TensorRT::TensorRT PROPERTIES
      IMPORTED_LOCATION ${TENSORRT_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${TENSORRT_INCLUDE_DIR})
  endif()
  target_link_libraries(tsubu PRIVATE TensorRT::TensorRT)
endif()
