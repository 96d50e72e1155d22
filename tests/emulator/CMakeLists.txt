# The CUDA kernels and their handlers, compiled for the host. The modules stay in the build folder.
set(EMULATED_KERNELS ${CUDA_KERNELS} probes.cu)
set_source_files_properties(${EMULATED_KERNELS} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "-xc++")

function(add_emulator name)
  add_extension(${name} ${EMULATED_KERNELS} ${CUDA_HANDLERS} machine.cc tensor_cores.cc)
  target_include_directories(${name} BEFORE PRIVATE .)
  target_link_libraries(${name} PRIVATE call)
  # Fibers return to stacks that control-flow protection has not seen.
  target_compile_options(${name} PRIVATE -fno-strict-aliasing -fcf-protection=none ${ARGN})
endfunction()

add_emulator(_emulator -O2)

# The stack goes unchecked, since the sanitizer does not know the fibers' stacks.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  add_emulator(_emulator_asan -O1 -fsanitize=address --param=asan-stack=0)
  target_link_options(_emulator_asan PRIVATE -fsanitize=address)
  set(preload "")
  foreach(library libasan.so libstdc++.so)
    execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -print-file-name=${library}
                    OUTPUT_VARIABLE path OUTPUT_STRIP_TRAILING_WHITESPACE)
    string(APPEND preload "${path} ")
  endforeach()
  file(WRITE "${CMAKE_CURRENT_BINARY_DIR}/asan_preload.txt" "${preload}")
endif()
