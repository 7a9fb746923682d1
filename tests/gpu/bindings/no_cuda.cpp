// Takes the place of TensorRT's libraries below its real Python bindings, and fails as they do on too old a driver.

struct Logger {
    void (**methods)(Logger*, int severity, const char* message);
};

static void* refuse(Logger* logger, int version) {
    const int log = version >= 110400 ? 4 : 0;  // in 11.4 it follows the methods of IVersionedInterface
    logger->methods[log](logger, 1, "Error Code 6: API Usage Error (CUDA initialization failure with error: 35)");
    return nullptr;
}

extern "C" {
void* createInferBuilder_INTERNAL(Logger* logger, int version) { return refuse(logger, version); }
void* createInferRuntime_INTERNAL(Logger* logger, int version) { return refuse(logger, version); }
void* createInferRefitter_INTERNAL() { return nullptr; }
void* createNvOnnxParser_INTERNAL() { return nullptr; }
void* createNvOnnxParserRefitter_INTERNAL() { return nullptr; }
void* getBuilderPluginRegistry() { return nullptr; }
void* getPluginRegistry() { return nullptr; }
int getNvOnnxParserVersion() { return 0; }
bool initLibNvInferPlugins() { return false; }
}
