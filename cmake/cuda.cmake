# Turns KVSIEVE_CUDA into KVSIEVE_WITH_CUDA, and names the sets of architectures that a .cu file can be built for.

set(KVSIEVE_WITH_CUDA OFF)
if(KVSIEVE_CUDA)
  string(TOUPPER "${KVSIEVE_CUDA}" cuda_mode)
  if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    find_program(KVSIEVE_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
    if(KVSIEVE_NVCC)
      set(CMAKE_CUDA_COMPILER "${KVSIEVE_NVCC}" CACHE FILEPATH "The CUDA compiler" FORCE)
    endif()
  endif()

  if(CMAKE_CUDA_COMPILER OR DEFINED ENV{CUDACXX})
    set(CMAKE_CUDA_ARCHITECTURES OFF) # chosen for each file below
    set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
    enable_language(CUDA)
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.1)
      set(KVSIEVE_WITH_CUDA ON)
    endif()
  endif()

  if(NOT KVSIEVE_WITH_CUDA AND NOT cuda_mode STREQUAL "AUTO")
    message(FATAL_ERROR "KVSIEVE_CUDA=${KVSIEVE_CUDA} needs nvcc 12.1 or later: put it on PATH or set CUDACXX")
  endif()
endif()

if(KVSIEVE_WITH_CUDA)
  find_package(CUDAToolkit REQUIRED)
  message(STATUS "kvsieve: building the CPU and GPU back ends (nvcc ${CMAKE_CUDA_COMPILER_VERSION})")
elseif(KVSIEVE_CUDA)
  message(STATUS "kvsieve: found no nvcc 12.1 or later, so building the CPU back end alone")
else()
  message(STATUS "kvsieve: building the CPU back end alone")
endif()

set(KVSIEVE_HOPPER_CODE -gencode=arch=compute_90a,code=sm_90a)
set(KVSIEVE_PORTABLE_CODE -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90,code=sm_90
                          -gencode=arch=compute_90,code=compute_90)

# `architectures` is HOPPER or PORTABLE, and the sources follow it.
function(kvsieve_add_cuda_sources target architectures)
  set_source_files_properties(${ARGN} PROPERTIES COMPILE_OPTIONS "${KVSIEVE_${architectures}_CODE}")
  target_sources(${target} PRIVATE ${ARGN})
endfunction()
