cmake_minimum_required(VERSION 3.21)
project(driver LANGUAGES CXX)

find_package(enginesmith REQUIRED)

add_executable(driver driver.cpp "${enginesmith_DIR}/tools/npy.cpp")
target_include_directories(driver PRIVATE "${enginesmith_DIR}/tools" ../stand_in/include)
target_link_libraries(driver PRIVATE enginesmith::runtime)
