# Installs the library and its headers as the CMake package `kvsieve`.

include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/kvsieve)

configure_package_config_file(cmake/kvsieve-config.cmake.in kvsieve-config.cmake INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(kvsieve-config-version.cmake COMPATIBILITY SameMinorVersion)

install(TARGETS kvsieve EXPORT kvsieve-targets)
install(DIRECTORY include/kvsieve TYPE INCLUDE)
install(EXPORT kvsieve-targets NAMESPACE kvsieve:: DESTINATION ${package_dir})
install(FILES ${PROJECT_BINARY_DIR}/kvsieve-config.cmake ${PROJECT_BINARY_DIR}/kvsieve-config-version.cmake
        DESTINATION ${package_dir})
