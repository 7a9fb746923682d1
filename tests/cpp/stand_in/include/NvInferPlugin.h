// A stand-in that declares only the TensorRT calls that the runtime makes. It is not NVIDIA's header.
#pragma once

extern "C" bool initLibNvInferPlugins(void* logger, const char* libNamespace);
