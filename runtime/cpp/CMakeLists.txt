cmake_minimum_required(VERSION 3.21)
project(enginesmith LANGUAGES CXX)

include(GNUInstallDirs)

set(ENGINESMITH_WITH_ONNXRUNTIME AUTO CACHE STRING "The backend for cpu bundles: ON, OFF or AUTO")
set(ENGINESMITH_WITH_TENSORRT AUTO CACHE STRING "The backend for sm_* bundles: ON, OFF or AUTO")
option(ENGINESMITH_WITH_TENSORRT_RTX "The backend for rtx bundles, in place of TensorRT" OFF)
option(ENGINESMITH_BUILD_TOOL "Build enginesmith-run" ${PROJECT_IS_TOP_LEVEL})
option(ENGINESMITH_INSTALL "Install the library and its CMake package" ${PROJECT_IS_TOP_LEVEL})
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release)
endif()

find_package(LibArchive REQUIRED)
find_package(nlohmann_json 3.9 REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(ZLIB REQUIRED)

add_library(enginesmith_runtime STATIC
    src/bundle.cpp src/capacities.cpp src/engine.cpp src/inputs.cpp src/manifest.cpp src/session.cpp src/signature.cpp
    src/types.cpp)
add_library(enginesmith::runtime ALIAS enginesmith_runtime)
set_target_properties(enginesmith_runtime PROPERTIES EXPORT_NAME runtime POSITION_INDEPENDENT_CODE ON)
target_compile_features(enginesmith_runtime PUBLIC cxx_std_17)
target_include_directories(enginesmith_runtime PUBLIC
    "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
target_link_libraries(enginesmith_runtime PRIVATE
    LibArchive::LibArchive OpenSSL::Crypto ZLIB::ZLIB "$<BUILD_INTERFACE:nlohmann_json::nlohmann_json>")

include(cmake/backends.cmake)

if(ENGINESMITH_BUILD_TOOL)
    add_executable(enginesmith-run tools/npy.cpp tools/run.cpp)
    target_link_libraries(enginesmith-run PRIVATE enginesmith::runtime)
    set_target_properties(enginesmith-run PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endif()

if(ENGINESMITH_INSTALL)
    set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/enginesmith")
    configure_file(cmake/installed-config.cmake.in installed/enginesmith-config.cmake @ONLY)
    install(FILES "${CMAKE_CURRENT_BINARY_DIR}/installed/enginesmith-config.cmake" DESTINATION "${package_dir}")
    install(TARGETS enginesmith_runtime EXPORT enginesmith-targets)
    install(EXPORT enginesmith-targets NAMESPACE enginesmith:: DESTINATION "${package_dir}")
    install(DIRECTORY include/ TYPE INCLUDE)
    if(ENGINESMITH_BUILD_TOOL)
        install(TARGETS enginesmith-run)
    endif()
endif()
