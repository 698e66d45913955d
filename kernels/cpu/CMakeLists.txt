cmake_minimum_required(VERSION 3.18)
project(qbench_core LANGUAGES CXX)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "The core is written over GCC's vector extensions: build it with GCC or Clang.")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
# torch's macOS wheels carry their own libomp, and a second copy in one process aborts it.
if(NOT APPLE)
  find_package(OpenMP)
endif()

add_library(common INTERFACE)
target_include_directories(common INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}")
target_compile_options(common INTERFACE -Wall -Wextra -Wno-psabi -fno-math-errno)
if(OpenMP_CXX_FOUND)
  target_link_libraries(common INTERFACE OpenMP::OpenMP_CXX)
endif()

set(isas baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  list(APPEND isas avx2 avx512)
endif()
set(flags_avx2 -mavx2 -mfma -mf16c)
set(flags_avx512 ${flags_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)

file(GLOB encoders CONFIGURE_DEPENDS encode/*.cpp)
file(GLOB multipliers CONFIGURE_DEPENDS matmul/*.cpp)
# These must round exactly as their references do, on every instruction set.
set_source_files_properties(${encoders} matmul/w8a8.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
# At -O3, GCC 12 gives two arrays of this file one stack slot while both are in use.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  set_property(SOURCE encode/point_rounding.cpp APPEND PROPERTY COMPILE_OPTIONS -fstack-reuse=none)
endif()
set(kernels ${encoders} ${multipliers})
set(bindings ${kernels})
list(FILTER kernels EXCLUDE REGEX "bindings\\.cpp$")
list(FILTER bindings INCLUDE REGEX "bindings\\.cpp$")

nanobind_add_module(_core NOMINSIZE module.cpp ${bindings})
target_link_libraries(_core PRIVATE common)

# The linker keeps the first copy of an inline function, so the narrowest instruction set goes first.
foreach(isa IN LISTS isas)
  add_library(${isa} OBJECT ${kernels})
  target_compile_definitions(${isa} PRIVATE QBENCH_ISA=${isa})
  target_compile_options(${isa} PRIVATE ${flags_${isa}})
  target_link_libraries(${isa} PRIVATE common)
  target_sources(_core PRIVATE $<TARGET_OBJECTS:${isa}>)
endforeach()

install(TARGETS _core LIBRARY DESTINATION qbench_kernels)
