cmake_minimum_required(VERSION 3.18...3.31)
project(jax_ops LANGUAGES CXX)

set(JAX_OPS_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO for when nvcc is found")
set(JAX_OPS_CUDA_ARCHITECTURES release CACHE STRING "release, or as CMAKE_CUDA_ARCHITECTURES")
set(JAX_OPS_INSTRUCTION_SETS all CACHE STRING "all, or native for the highest that this machine has")
option(JAX_OPS_EMULATOR "Build the CUDA emulator and the sanitizers' modules, for the tests" OFF)
option(JAX_OPS_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# With paths relative to the source, builds in other folders find the same objects in the cache.
find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER env "CCACHE_BASEDIR=${CMAKE_SOURCE_DIR}" "${CCACHE}")
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})

# The folder of an installed Python package, found without importing it.
function(find_python_package package result)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "Building jax_ops needs ${package}, which ${Python_EXECUTABLE} does not have")
  endif()
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

find_python_package(jaxlib JAXLIB_DIR)
if(NOT EXISTS "${JAXLIB_DIR}/include/xla/ffi/api/ffi.h")
  message(FATAL_ERROR "Building jax_ops needs XLA's FFI headers, and ${JAXLIB_DIR} has no "
          "include/xla/ffi/api/ffi.h. Install jaxlib again from its wheel.")
endif()
find_python_package(nanobind NANOBIND_PACKAGE_DIR)
find_package(nanobind CONFIG REQUIRED HINTS "${NANOBIND_PACKAGE_DIR}/cmake")

add_library(settings INTERFACE)
target_include_directories(settings INTERFACE csrc)
# Quantisation must round exactly where the formulas do, so kernels ask for each FMA by name.
target_compile_options(settings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-Wall;-Wextra;$<$<BOOL:${JAX_OPS_WERROR}>:-Werror>>")

# Kernels see neither XLA's headers nor Python's, so their objects suit any version of both.
add_library(xla_headers INTERFACE)
target_include_directories(xla_headers SYSTEM INTERFACE "${JAXLIB_DIR}/include")

function(add_extension name)
  nanobind_add_module(${name} STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${ARGN})
  target_link_libraries(${name} PRIVATE settings xla_headers)
  target_compile_definitions(${name} PRIVATE JAX_OPS_MODULE=${name})
endfunction()

function(add_installed_extension name)
  add_extension(${name} ${ARGN})
  install(TARGETS ${name} LIBRARY DESTINATION jax_ops)
endfunction()

file(GLOB HOST_SOURCES csrc/common/host_module.cc csrc/common/refusal.cc csrc/octree/bindings.cc
     csrc/octree/builder.cc csrc/voxels/bindings.cc)
file(GLOB CALL_SOURCES csrc/common/call.cc csrc/common/xla_call.cc)
file(GLOB CPU_RUNTIME csrc/common/cpu/blocks.cc csrc/common/cpu/cache.cc csrc/common/cpu/handlers.cc
     csrc/common/cpu/pages.cc csrc/common/cpu/workers.cc)

add_installed_extension(_host ${HOST_SOURCES})

add_library(call OBJECT ${CALL_SOURCES})
add_library(cpu_runtime OBJECT ${CPU_RUNTIME})
target_link_libraries(call PRIVATE settings xla_headers)
target_link_libraries(cpu_runtime PRIVATE settings xla_headers)

# One extension module for each instruction set. The linker never sees two sets together, so it
# cannot merge an inline function, even one of the standard library's, across them.
file(GLOB CPU_KERNELS CONFIGURE_DEPENDS csrc/*/cpu*.cc)
set(FLAGS_baseline "")
set(FLAGS_avx2 -mavx2 -mfma -mf16c)
set(FLAGS_avx512 ${FLAGS_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)

if(JAX_OPS_INSTRUCTION_SETS STREQUAL "native")
  try_run(failed compiled "${CMAKE_BINARY_DIR}/native" "${CMAKE_SOURCE_DIR}/csrc/common/highest_set.cc"
          RUN_OUTPUT_VARIABLE instruction_sets COMPILE_OUTPUT_VARIABLE log)
  if(failed OR NOT compiled)
    message(FATAL_ERROR "Cannot tell this machine's instruction set: ${log}")
  endif()
elseif(NOT JAX_OPS_INSTRUCTION_SETS STREQUAL "all")
  message(FATAL_ERROR "JAX_OPS_INSTRUCTION_SETS must be all or native, got ${JAX_OPS_INSTRUCTION_SETS}")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(instruction_sets baseline avx2 avx512)
else()
  set(instruction_sets baseline)
endif()

foreach(name ${instruction_sets})
  add_library(kernels_${name} OBJECT ${CPU_KERNELS})
  target_link_libraries(kernels_${name} PRIVATE settings)
  target_compile_options(kernels_${name} PRIVATE ${FLAGS_${name}})
  add_installed_extension(_cpu_${name} csrc/common/cpu/module.cc)
  target_link_libraries(_cpu_${name} PRIVATE kernels_${name} call cpu_runtime)
endforeach()

file(GLOB CUDA_KERNELS CONFIGURE_DEPENDS csrc/*/*.cu)
file(GLOB CUDA_HANDLERS CONFIGURE_DEPENDS csrc/common/cuda/*.cc)

set(build_cuda ${JAX_OPS_CUDA})
if(JAX_OPS_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  if(NOT CMAKE_CUDA_COMPILER)
    unset(CMAKE_CUDA_COMPILER CACHE)  # Look again, in case it has been installed since.
  endif()
  check_language(CUDA)
  set(build_cuda ${CMAKE_CUDA_COMPILER})
endif()
if(build_cuda)
  set(CMAKE_CUDA_ARCHITECTURES 75)  # For CMake's trial of the compiler.
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
    message(FATAL_ERROR "The CUDA kernels need nvcc 12 or later, and this is "
            "${CMAKE_CUDA_COMPILER_VERSION}. Set JAX_OPS_CUDA=OFF to build for the CPU alone.")
  endif()
  set(CMAKE_CUDA_STANDARD 20)
  if(CMAKE_VERSION VERSION_LESS 3.25.2)  # These do not know nvcc's flag.
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  endif()
  set(architectures ${JAX_OPS_CUDA_ARCHITECTURES})
  if(architectures STREQUAL "release")
    # Code runs on every card of its major version. The newest also goes in as PTX, for later cards.
    execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code OUTPUT_VARIABLE known)
    string(REGEX MATCHALL "(75|80|90|1[0-9]0)" architectures "${known}")
    list(REMOVE_DUPLICATES architectures)
    list(SORT architectures COMPARE NATURAL)
    list(POP_BACK architectures newest)
    list(TRANSFORM architectures APPEND -real)
    list(APPEND architectures ${newest})
  endif()
  add_library(cuda_kernels OBJECT ${CUDA_KERNELS} csrc/common/cuda/driver.cu)
  set_target_properties(cuda_kernels PROPERTIES CUDA_ARCHITECTURES "${architectures}")
  target_link_libraries(cuda_kernels PRIVATE settings)
  target_compile_options(cuda_kernels PRIVATE --fmad=false)
  if(NOT JAX_OPS_EMULATOR)  # The cache would not restore the PTX that the tests' build keeps.
    set_target_properties(cuda_kernels PROPERTIES CUDA_COMPILER_LAUNCHER "${CMAKE_CXX_COMPILER_LAUNCHER}")
  else()  # The tests' build is always strict, since a spill is a fault to them.
    # nvcc drops empty initialisers on the way to the host compiler, which would then miss them.
    target_compile_options(cuda_kernels PRIVATE --Werror=all-warnings
      -Xcompiler=-Wall,-Wextra,-Werror,-Wno-missing-field-initializers
      -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
    # The tests read the PTX that is kept, in a folder for each op.
    foreach(source ${CUDA_KERNELS})
      string(REGEX REPLACE ".*/([^/]+)/[^/]+$" "${CMAKE_BINARY_DIR}/ptx/\\1" folder "${source}")
      file(MAKE_DIRECTORY "${folder}")
      set_source_files_properties("${source}" PROPERTIES COMPILE_OPTIONS "--keep;--keep-dir=${folder}")
    endforeach()
  endif()
  add_installed_extension(_cuda ${CUDA_HANDLERS})
  target_link_libraries(_cuda PRIVATE call cuda_kernels)
  string(REPLACE ";" ", " built_for "${architectures}")
  target_compile_definitions(_cuda PRIVATE JAX_OPS_HAS_DRIVER JAX_OPS_BUILT_FOR="${built_for}")
else()
  message(STATUS "jax_ops: building without CUDA kernels")
endif()

if(JAX_OPS_EMULATOR)
  add_subdirectory(tests)
endif()
