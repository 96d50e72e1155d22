# Modules for the tests alone. They stay in the build folder.

# The CUDA kernels and their handlers, compiled for the host.
set(EMULATED_KERNELS ${CUDA_KERNELS} cuda/emulator/probes.cu)
set_source_files_properties(${EMULATED_KERNELS} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "-xc++")

# It touches only registers, and shared memory that the machine has checked, so both emulators
# share it without the sanitizer.
add_library(tensor_cores OBJECT cuda/emulator/tensor_cores.cc)
target_link_libraries(tensor_cores PRIVATE settings)
target_compile_options(tensor_cores PRIVATE -O3 -fno-strict-aliasing -fcf-protection=none)

function(add_emulator name)
  add_extension(${name} ${EMULATED_KERNELS} ${CUDA_HANDLERS} ../csrc/common/cpu/blocks.cc
                cuda/emulator/driver.cc cuda/emulator/machine.cc)
  target_include_directories(${name} BEFORE PRIVATE cuda/emulator)
  target_link_libraries(${name} PRIVATE call tensor_cores)
  # Fibers return to stacks that control-flow protection has not seen.
  target_compile_options(${name} PRIVATE -fno-strict-aliasing -fcf-protection=none ${ARGN})
  if(APPLE)  # It keeps swapcontext behind these.
    target_compile_definitions(${name} PRIVATE _XOPEN_SOURCE=700 _DARWIN_C_SOURCE)
    target_compile_options(${name} PRIVATE -Wno-deprecated-declarations)
  endif()
endfunction()

add_emulator(_emulator -O2)

if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU" OR NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  return()
endif()

# The stack goes unchecked, since the sanitizer does not know the fibers' stacks. With another
# model of thread-local storage, it would intercept every look at the current machine.
add_emulator(_emulator_asan -O1 -fsanitize=address --param=asan-stack=0 -ftls-model=initial-exec)
target_link_options(_emulator_asan PRIVATE -fsanitize=address)

function(add_sanitized name)
  add_extension(${name} ${ARGN})
  set(checks -fsanitize=address,undefined,float-cast-overflow -fno-sanitize=vptr -fno-sanitize-recover=all)
  target_compile_options(${name} PRIVATE -O0 ${checks})  # Optimising doubles the build time.
  target_link_options(${name} PRIVATE ${checks})
endfunction()

# In the baseline instruction set, which has no masked loads for the sanitizer to miss.
add_sanitized(_cpu_sanitized ../csrc/common/cpu/module.cc ${CPU_KERNELS} ${CALL_SOURCES} ${CPU_RUNTIME})
add_sanitized(_host_sanitized ${HOST_SOURCES})

add_executable(thread_loop ops/thread_loop.cc ../csrc/common/cpu/workers.cc)
target_link_libraries(thread_loop PRIVATE settings)
target_compile_options(thread_loop PRIVATE -O1 -fsanitize=thread)
target_link_options(thread_loop PRIVATE -fsanitize=thread)

set(preload "")
foreach(library libasan.so libstdc++.so)
  execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -print-file-name=${library}
                  OUTPUT_VARIABLE path OUTPUT_STRIP_TRAILING_WHITESPACE)
  string(APPEND preload "${path} ")
endforeach()
file(WRITE "${CMAKE_CURRENT_BINARY_DIR}/asan_preload.txt" "${preload}")
