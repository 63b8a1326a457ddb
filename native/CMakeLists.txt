cmake_minimum_required(VERSION 3.18)
project(aiocoll LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Fused multiply-add would round differently from one instruction set to the next.
add_compile_options(-Wall -Wextra -ffp-contract=off)

find_package(Threads REQUIRED)
file(GLOB sources endpoint/*.cpp log/*.cpp match/*.cpp transfer/*.cpp reduce/simd.cpp)
add_library(core STATIC ${sources})
target_include_directories(core PUBLIC .)
target_link_libraries(core PUBLIC Threads::Threads)

# A Mac can build for the other kind of CPU, or for both at once.
set(cpus "${CMAKE_SYSTEM_PROCESSOR}")
if(APPLE AND CMAKE_OSX_ARCHITECTURES)
  set(cpus "${CMAKE_OSX_ARCHITECTURES}")
endif()

# The kernels are compiled once for each instruction set; simd.cpp picks one at run time.
function(add_kernels name)
  add_library(kernels_${name} OBJECT reduce/kernels.cpp)
  target_include_directories(kernels_${name} PRIVATE .)
  target_compile_definitions(kernels_${name} PRIVATE KERNELS=${name})
  if(cpus MATCHES ";")
    list(TRANSFORM ARGN PREPEND "SHELL:-Xarch_x86_64 ")
  endif()
  target_compile_options(kernels_${name} PRIVATE -Wno-psabi ${ARGN})
  target_sources(core PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

add_kernels(portable)
if(cpus MATCHES "x86_64|amd64|AMD64")
  add_kernels(avx2 -mavx2 -mf16c)
  add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()

if(SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module NumPy)
  Python_add_library(_native MODULE WITH_SOABI python/module.cpp)
  target_link_libraries(_native PRIVATE core Python::NumPy)
  install(TARGETS _native DESTINATION aiocoll)
endif()
