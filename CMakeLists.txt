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

set(NATIVE distcomm/native)
nanobind_add_module(_native NOMINSIZE NOSTRIP
  ${NATIVE}/bands.cpp ${NATIVE}/batch.cpp ${NATIVE}/blueprint.cpp ${NATIVE}/blueprint_calls.cpp
  ${NATIVE}/cache_distance.cpp ${NATIVE}/copy_table.cpp ${NATIVE}/cupy_array.cpp ${NATIVE}/entry.cpp
  ${NATIVE}/exchange.cpp ${NATIVE}/exchange_builder.cpp ${NATIVE}/filling.cpp ${NATIVE}/instruction_set.cpp ${NATIVE}/leaders.cpp
  ${NATIVE}/kernel_calls.cpp ${NATIVE}/kernel_filling.cpp ${NATIVE}/message_calls.cpp ${NATIVE}/module.cpp
  ${NATIVE}/new_calls.cpp ${NATIVE}/outline.cpp ${NATIVE}/overlap.cpp ${NATIVE}/pages.cpp ${NATIVE}/post.cpp
  ${NATIVE}/records.cpp ${NATIVE}/replay.cpp ${NATIVE}/steps.cpp ${NATIVE}/stream.cpp ${NATIVE}/strided_copy.cpp
  ${NATIVE}/sum_table.cpp ${NATIVE}/task.cpp ${NATIVE}/tensors.cpp ${NATIVE}/transfer.cpp ${NATIVE}/transposition.cpp
  ${NATIVE}/wire.cpp)
target_link_libraries(_native PRIVATE Python::NumPy)
target_compile_options(_native PRIVATE -Wall -Wextra)

# The inner loops are built once per instruction set, each time in a namespace of that name.
function(add_loops name)
  add_library(${name} OBJECT
    ${NATIVE}/loops/add_copies.cpp ${NATIVE}/loops/fold.cpp ${NATIVE}/loops/move.cpp ${NATIVE}/loops/rows.cpp
    ${NATIVE}/loops/transpose.cpp ${NATIVE}/loops/weave.cpp)
  target_compile_definitions(${name} PRIVATE INSTRUCTION_SET=${name})
  target_compile_options(${name} PRIVATE -Wall -Wextra -Wno-psabi ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()
add_loops(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  add_loops(avx2 -mavx2 -mf16c -mprfchw)
endif()

install(TARGETS _native LIBRARY DESTINATION distcomm)
