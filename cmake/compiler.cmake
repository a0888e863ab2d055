# Build type, language level, warnings, sanitizers and the compiler cache.

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Debug, Release, RelWithDebInfo or MinSizeRel" FORCE)
endif()

set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

find_program(KVSIEVE_CCACHE ccache)
foreach(language CXX CUDA)
  set(CMAKE_${language}_STANDARD 20)
  set(CMAKE_${language}_STANDARD_REQUIRED ON)
  set(CMAKE_${language}_EXTENSIONS OFF)
  set(CMAKE_${language}_VISIBILITY_PRESET hidden)
  if(KVSIEVE_CCACHE AND NOT DEFINED CMAKE_${language}_COMPILER_LAUNCHER)
    set(CMAKE_${language}_COMPILER_LAUNCHER ${KVSIEVE_CCACHE})
  endif()
endforeach()

# Results are promised bit for bit, and selection needs subnormals and NaN. These options follow the flags of an
# enclosing project or of the environment, and so undo any fast math there. Host code fuses a multiply and an add only
# on request.
set(KVSIEVE_CXX_OPTIONS -Wall -Wextra -fno-fast-math -ffp-contract=off)
set(KVSIEVE_CUDA_OPTIONS --expt-relaxed-constexpr --ftz=false --prec-div=true --prec-sqrt=true --fmad=true
                         -Xcompiler=-Wall,-Wextra,-fno-fast-math)
if(KVSIEVE_FOR_SANITIZER)
  list(APPEND KVSIEVE_CUDA_OPTIONS -DKVSIEVE_FOR_SANITIZER -lineinfo)
endif()

# A sanitizer's first report ends the program. The assertions check indices into the standard containers.
if(KVSIEVE_SANITIZE)
  list(APPEND KVSIEVE_CXX_OPTIONS -fsanitize=${KVSIEVE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer
                                  -O1 -g1 -UNDEBUG -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${KVSIEVE_SANITIZE})
endif()
