# `cmake --install` puts the engine where find_package(blockdraft) finds it. The wheel holds none of this.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME cpp)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/blockdraft)
set(header_folder ${CMAKE_INSTALL_INCLUDEDIR}/blockdraft)

install(TARGETS blockdraft blockdraft_engine blockdraft_dependencies EXPORT blockdraft
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR} ${header_folder} ${header_folder}/detail)
if(TARGET blockdraft_kernels)
  install(TARGETS blockdraft_kernels EXPORT blockdraft)
endif()
# The public headers, those of earlier releases under their old paths, and all the rest, which may change.
install(DIRECTORY include/blockdraft/ src/compat/ DESTINATION ${header_folder})
install(DIRECTORY src/ DESTINATION ${header_folder}/detail FILES_MATCHING PATTERN *.h PATTERN compat EXCLUDE)
install(EXPORT blockdraft NAMESPACE blockdraft:: FILE targets.cmake DESTINATION ${package_folder})

configure_file(cmake/blockdraft-config.cmake.in blockdraft-config.cmake @ONLY)
write_basic_package_version_file(blockdraft-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/blockdraft-config.cmake ${PROJECT_BINARY_DIR}/blockdraft-config-version.cmake
        DESTINATION ${package_folder})
