# The stand-in's libnvinfer holds its CUDA calls too, so no toolkit is looked for.
if(NOT TARGET CUDA::cudart)
    add_library(CUDA::cudart INTERFACE IMPORTED)
endif()
