cmake_minimum_required(VERSION 3.18)
project(aviary LANGUAGES CXX)

option(AVIARY_EMULATE_AVX512 "Also build the AVX-512 and AMX kernels in a form that any CPU runs, for tests" OFF)
option(AVIARY_THIS_CPU "Build only the portable kernels and the fastest that this CPU runs" OFF)

set(CMAKE_CXX_STANDARD 20)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# One module an instruction set: in a shared one, the linker could give an inline function's
# AVX-512 copy to every caller.
function(add_kernels isa)
  string(TOUPPER ${isa} flag)
  nanobind_add_module(_cpu_${isa} NOMINSIZE csrc/module.cpp)
  target_compile_definitions(_cpu_${isa} PRIVATE AVIARY_MODULE=_cpu_${isa} AVIARY_ISA=${isa} AVIARY_${flag})
  # Left to fuse multiplies and adds itself, the compiler could round a row differently in each tile shape.
  target_compile_options(_cpu_${isa} PRIVATE -O3 -ffp-contract=off -fno-strict-aliasing -Wall -Wno-psabi ${ARGN})
  target_link_libraries(_cpu_${isa} PRIVATE Threads::Threads)
  install(TARGETS _cpu_${isa} LIBRARY DESTINATION aviary/kernels)
endfunction()

# Where the CPU's features cannot be read, all kernels are built.
set(wanted avx2 avx512 amx arm)
if(AVIARY_THIS_CPU AND EXISTS /proc/cpuinfo)
  file(STRINGS /proc/cpuinfo features REGEX "^flags" LIMIT_COUNT 1)
  if(features MATCHES "amx_bf16")
    set(wanted avx512 amx)  # The system may refuse a process the use of AMX.
  elseif(features MATCHES "avx512_bf16")
    set(wanted avx512)
  elseif(features)
    set(wanted avx2)
  endif()
endif()

function(add_kernels_if_wanted isa)
  if(isa IN_LIST wanted)
    add_kernels(${isa} ${ARGN})
  endif()
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels_if_wanted(avx2 -mavx2 -mfma)
  set(avx512_flags -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512bf16 -mavx512vnni -mprfchw)
  add_kernels_if_wanted(avx512 ${avx512_flags})
  add_kernels_if_wanted(amx ${avx512_flags})
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  add_kernels_if_wanted(arm -march=armv8.2-a+fp16+dotprod+bf16)
endif()
if(AVIARY_EMULATE_AVX512)
  add_kernels(avx512_emulated -O1)
  add_kernels(amx_emulated -O1)
endif()
