# The library that the Python package loads. It speaks tvm-ffi's C ABI and knows nothing of CPython's or PyTorch's.

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND "${Python_EXECUTABLE}" -m tvm_ffi.config --cmakedir
                OUTPUT_VARIABLE tvm_ffi_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(tvm_ffi CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS *.cpp)
add_library(kvsieve_ffi MODULE ${binding_sources})
set_target_properties(kvsieve_ffi PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# tvm-ffi's own symbols stay undefined: importing tvm_ffi has loaded them before this library is opened.
target_link_libraries(kvsieve_ffi PRIVATE kvsieve kvsieve_internal tvm_ffi::header)
if(APPLE)
  target_link_options(kvsieve_ffi PRIVATE LINKER:-undefined,dynamic_lookup)
else()
  # Keeps the static CUDA runtime apart from PyTorch's.
  target_link_options(kvsieve_ffi PRIVATE LINKER:--exclude-libs,ALL)
endif()

if(SKBUILD)
  install(TARGETS kvsieve_ffi LIBRARY DESTINATION kvsieve)
endif()
