cmake_minimum_required(VERSION 3.18)
project(jspec_native LANGUAGES CXX)

include(CheckCXXCompilerFlag)
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE JAXLIB OUTPUT_STRIP_TRAILING_WHITESPACE)

# A library for each instruction set, so that no code of a wider one can be linked into a narrower one.
function(build name)
  check_cxx_compiler_flag("${ARGN}" COMPILES_${name})
  if(ARGN AND NOT COMPILES_${name})  # an old compiler still builds the narrower ones
    return()
  endif()
  add_library(${name} MODULE kernels.cc)
  set_target_properties(${name} PROPERTIES PREFIX "" SUFFIX ".so" CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
  target_include_directories(${name} SYSTEM PRIVATE "${JAXLIB}/include")
  target_compile_options(${name} PRIVATE -O3 -ffp-contract=off -fno-strict-aliasing ${ARGN})
  install(TARGETS ${name} DESTINATION jspec_native)
endfunction()

build(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT PORTABLE_ONLY)
  set(AVX512 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  build(avx2 -mavx2 -mfma)
  build(avxvnni -mavx2 -mfma -mavxvnni)
  build(avx512 ${AVX512})
  build(avx512vnni ${AVX512} -mavx512vnni)
  build(avx512bf16 ${AVX512} -mavx512vnni -mavx512bf16)
  build(amx ${AVX512} -mavx512vnni -mavx512bf16 -mamx-tile -mamx-bf16 -mamx-int8)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64" AND NOT PORTABLE_ONLY)
  build(dotprod -march=armv8.2-a+dotprod)
endif()
