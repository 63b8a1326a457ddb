cmake_minimum_required(VERSION 3.18)
project(aiocoll LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Fused multiply-add would round differently from one instruction set to the next.
add_compile_options(-Wall -Wextra -ffp-contract=off)

find_package(Threads REQUIRED)
add_library(engine STATIC
  endpoint/endpoint.cpp endpoint/progress.cpp match/matcher.cpp reduce/simd.cpp
  transfer/transfer.cpp)
target_include_directories(engine PUBLIC .)
target_link_libraries(engine PUBLIC Threads::Threads)

# The kernels are compiled once for each instruction set; simd.cpp picks one at run time.
function(add_kernels name)
  add_library(kernels_${name} OBJECT reduce/kernels.cpp)
  target_include_directories(kernels_${name} PRIVATE .)
  target_compile_definitions(kernels_${name} PRIVATE KERNELS=${name})
  target_compile_options(kernels_${name} PRIVATE -Wno-psabi ${ARGN})
  target_sources(engine PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mf16c)
  add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()

if(SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module NumPy)
  Python_add_library(_engine MODULE WITH_SOABI python/module.cpp)
  target_link_libraries(_engine PRIVATE engine Python::NumPy)
  install(TARGETS _engine DESTINATION aiocoll_shm)
endif()
