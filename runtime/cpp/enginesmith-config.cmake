# find_package(enginesmith) on the source, which the calling project then builds as part of itself.
if(NOT TARGET enginesmith::runtime)
    add_subdirectory("${CMAKE_CURRENT_LIST_DIR}" "${CMAKE_CURRENT_BINARY_DIR}/enginesmith")
endif()
