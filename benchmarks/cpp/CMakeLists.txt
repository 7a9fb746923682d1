cmake_minimum_required(VERSION 3.21)
project(race LANGUAGES CXX)

set(ENGINESMITH_WITH_ONNXRUNTIME ON CACHE STRING "")
find_package(enginesmith REQUIRED)

add_executable(race race.cpp)
target_include_directories(race SYSTEM PRIVATE "${ENGINESMITH_ONNXRUNTIME_INCLUDE_DIR}")
target_link_libraries(race PRIVATE enginesmith::runtime "${ENGINESMITH_ONNXRUNTIME_LIBRARY}")
# conda-forge's library needs the newer libstdc++ beside it, which is found at run time but not by the linker.
target_link_options(race PRIVATE "LINKER:--allow-shlib-undefined")
