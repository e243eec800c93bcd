cmake_minimum_required(VERSION 3.18)
project(distcomm LANGUAGES CXX)

option(DISTCOMM_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)

# A fused multiply-add would round differently from NumPy and from the GPU.
add_compile_options(-ffp-contract=off)
if(DISTCOMM_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=undefined -O1 -g1)
  add_link_options(-fsanitize=address,undefined)
endif()

set(NATIVE ${PROJECT_SOURCE_DIR}/distcomm/native)
include_directories(${NATIVE})
set(INNER_LOOPS add_copies.cpp fold.cpp move.cpp rows.cpp transpose.cpp weave.cpp)
list(TRANSFORM INNER_LOOPS PREPEND ${NATIVE}/loops/)
file(GLOB SOURCES CONFIGURE_DEPENDS ${NATIVE}/*/*.cpp)
list(REMOVE_ITEM SOURCES ${INNER_LOOPS})

nanobind_add_module(_native NOMINSIZE NOSTRIP ${SOURCES})
target_link_libraries(_native PRIVATE Python::NumPy)
target_compile_options(_native PRIVATE -Wall -Wextra)

# The inner loops are built once per instruction set, each time in a namespace of that name.
function(add_loops name)
  add_library(${name} OBJECT ${INNER_LOOPS})
  target_compile_definitions(${name} PRIVATE INSTRUCTION_SET=${name})
  target_compile_options(${name} PRIVATE -Wall -Wextra -Wno-psabi ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()
add_loops(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  add_loops(avx2 -mavx2 -mf16c -mprfchw)
  if(DISTCOMM_SANITIZE)
    # Sanitized runs use the AVX2 loops, and instrumenting the portable ones too would take minutes.
    target_compile_options(portable PRIVATE -O0 -fno-sanitize=all)
  endif()
endif()

install(TARGETS _native LIBRARY DESTINATION distcomm)
