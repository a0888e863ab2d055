find_package(GTest REQUIRED)

function(kvsieve_add_test name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE kvsieve kvsieve_internal GTest::gtest_main)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  add_test(NAME ${name} COMMAND ${name})
endfunction()

file(GLOB host_tests CONFIGURE_DEPENDS *.cpp)
kvsieve_add_test(kvsieve_tests ${host_tests})
set_source_files_properties(layout_test.cpp PROPERTIES COMPILE_DEFINITIONS KVSIEVE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")

# These skip themselves on a machine without a GPU.
file(GLOB cuda_tests CONFIGURE_DEPENDS *.cu)
if(KVSIEVE_WITH_CUDA AND cuda_tests)
  kvsieve_add_test(kvsieve_cuda_tests)
  kvsieve_add_cuda_sources(kvsieve_cuda_tests PORTABLE ${cuda_tests})
  target_link_libraries(kvsieve_cuda_tests PRIVATE CUDA::cudart_static)
endif()
