# For FetchContent and add_subdirectory. The build runs scripts/install-c, which needs cargo.
cmake_minimum_required(VERSION 3.24)
project(device_global LANGUAGES NONE)

option(DEVICE_GLOBAL_STATIC "Link programs with the static library" OFF)
set(DEVICE_GLOBAL_CARGO_OPTIONS "" CACHE STRING "A list of options for cargo, such as --profile;dev")
set(DEVICE_GLOBAL_CARGO_TARGET_DIR "${PROJECT_BINARY_DIR}/cargo" CACHE PATH "Where cargo builds")

# Before 1.0, every minor version may change the interface.
file(STRINGS Cargo.toml version REGEX "^version = " LIMIT_COUNT 1)
string(REGEX MATCH "0\\.[0-9]+|[1-9][0-9]*" abi "${version}")

set(prefix "${PROJECT_BINARY_DIR}/prefix")
set(libraries libdevice_global.a libdevice_global_nonshared.a libdevice_global.so.${abi})
list(TRANSFORM libraries PREPEND "${prefix}/lib/")
file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/* include/* cmake/*)
add_custom_command(OUTPUT ${libraries} DEPENDS ${sources} Cargo.toml Cargo.lock scripts/install-c
  COMMAND "${CMAKE_COMMAND}" -E env --unset=DESTDIR "CARGO_TARGET_DIR=${DEVICE_GLOBAL_CARGO_TARGET_DIR}"
          "${PROJECT_SOURCE_DIR}/scripts/install-c" "${prefix}" ${DEVICE_GLOBAL_CARGO_OPTIONS}
  VERBATIM)
add_custom_target(device_global_libraries ALL DEPENDS ${libraries})

include(cmake/targets.cmake)
device_global_add_targets("${PROJECT_SOURCE_DIR}/include" "${prefix}/lib" ${abi} "")
add_dependencies(device_global::device_global device_global_libraries)
install(DIRECTORY "${prefix}/" DESTINATION . USE_SOURCE_PERMISSIONS)
