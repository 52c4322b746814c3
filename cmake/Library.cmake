# The shared library gradwire::gradwire, and the package that `cmake --install` makes of it.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(export_map "${CMAKE_CURRENT_LIST_DIR}/exports.map")
add_library(gradwire SHARED $<TARGET_OBJECTS:gradwire_core> $<TARGET_OBJECTS:gradwire_network>)
add_library(gradwire::gradwire ALIAS gradwire)
target_include_directories(gradwire PUBLIC
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
  "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
target_compile_features(gradwire PUBLIC cxx_std_20)
target_link_libraries(gradwire PUBLIC Libtorch::core PRIVATE gradwire_internal)
target_link_options(gradwire PRIVATE "LINKER:--version-script=${export_map}")
set_target_properties(gradwire PROPERTIES
  LINKER_LANGUAGE CXX
  LINK_DEPENDS "${export_map}"
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  INSTALL_RPATH_USE_LINK_PATH ON)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/gradwire")
configure_file("${CMAKE_CURRENT_LIST_DIR}/gradwireConfig.cmake.in" gradwireConfig.cmake @ONLY)
# A later release keeps programs compiling, though they must be built again.
write_basic_package_version_file(gradwireConfigVersion.cmake COMPATIBILITY AnyNewerVersion)

install(TARGETS gradwire EXPORT gradwireTargets)
install(EXPORT gradwireTargets NAMESPACE gradwire:: DESTINATION "${package_folder}")
install(DIRECTORY include/ TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
install(FILES
  "${PROJECT_BINARY_DIR}/gradwireConfig.cmake"
  "${PROJECT_BINARY_DIR}/gradwireConfigVersion.cmake"
  "${CMAKE_CURRENT_LIST_DIR}/FindLibtorch.cmake"
  DESTINATION "${package_folder}")
