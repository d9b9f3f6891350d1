# Given as CMAKE_PROJECT_INCLUDE, this puts the headers beside it in place of CUDA and TensorRT.
foreach(target CUDA::cudart_static TensorRT::TensorRT)
  add_library(${target} INTERFACE IMPORTED)
  target_include_directories(${target} INTERFACE ${CMAKE_CURRENT_LIST_DIR})
endforeach()
