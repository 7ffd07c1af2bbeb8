cmake_minimum_required(VERSION 3.24)
project(image_filter LANGUAGES CXX CUDA)

# An installed package is used if there is one. Otherwise this builds the library with cargo.
include(FetchContent)
FetchContent_Declare(device_global SOURCE_DIR "${PROJECT_SOURCE_DIR}/../.." FIND_PACKAGE_ARGS)
FetchContent_MakeAvailable(device_global)

set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
add_executable(image_filter main.cu tone.cu)
target_link_libraries(image_filter PRIVATE device_global::device_global ${CMAKE_DL_LIBS})
add_library(column_filter MODULE column_filter.cu)
target_link_libraries(column_filter PRIVATE device_global::device_global)
