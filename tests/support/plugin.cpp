// A library with one TensorRT plugin, NAME, whose output has its input's type and shape. It has no kernel.
// It needs none of NVIDIA's headers: each struct lists the virtual methods of an IPluginV3 interface, in their order.
#include <cstdint>
#include <cstdio>
#include <cstdlib>

namespace {

using Any = const void*;

struct Info {
    const char* kind;
    int major = 1, minor = 0;
};

struct Sizes {
    int rank;
    Any axes[8];
};

struct Fields {
    int count = 0;
    Any items = nullptr;
} noFields;

struct Versioned {
    const char* kind;
    explicit Versioned(const char* name) : kind(name) {}
    virtual int language() { return 0; }
    virtual Info info() { return {kind}; }
    virtual ~Versioned() = default;
};

struct Core : Versioned {
    Core() : Versioned("PLUGIN_V3ONE_CORE") {}
    virtual const char* name() { return NAME; }
    virtual const char* version() { return "1"; }
    virtual const char* space() { return ""; }
};

struct Build : Versioned {
    Build() : Versioned("PLUGIN_V3ONE_BUILD") {}
    virtual int configure(Any, int, Any, int) { return 0; }
    virtual int outputTypes(int* outputs, int, const int* inputs, int) { return *outputs = *inputs, 0; }
    virtual int outputShapes(const Sizes* inputs, int, Any, int, Sizes* outputs, int, Any) {
        return *outputs = *inputs, 0;
    }
    virtual bool supports(int, Any, int, int) { return true; }
    virtual int outputCount() { return 1; }
    virtual std::size_t workspace(Any, int, Any, int) { return 0; }
    virtual int tactics(int*, int) { return 0; }
    virtual int tacticCount() { return 0; }
    virtual const char* timingCacheId() { return nullptr; }
    virtual int formatLimit() { return 100; }
    virtual const char* metadata() { return nullptr; }
};

struct Runtime : Versioned {
    Runtime() : Versioned("PLUGIN_V3ONE_RUNTIME") {}
    virtual int setTactic(int) { return 0; }
    virtual int onShapeChange(Any, int, Any, int) { return 0; }
    virtual int enqueue(Any, Any, Any, Any, Any, Any) { return -1; }
    virtual Any attach(Any) { return nullptr; }
    virtual Fields* fieldsToSerialize() { return &noFields; }
};

struct Plugin : Versioned {
    Core core;
    Build build;
    Runtime runtime;
    Plugin() : Versioned("PLUGIN") {}
    virtual Versioned* capability(int which) {
        Versioned* all[] = {&core, &build, &runtime};
        return all[which];
    }
    virtual Plugin* clone() { return new Plugin; }
};

struct Creator : Versioned {
    Creator() : Versioned("PLUGIN CREATOR_V3ONE") {}
    virtual Plugin* create(Any, Any, int) { return new Plugin; }
    virtual Fields* fields() { return &noFields; }
    virtual const char* name() { return NAME; }
    virtual const char* version() { return "1"; }
    virtual const char* space() { return ""; }
};

Creator* creators[] = {new Creator};

// Shows a test that this code has run.
const bool marked = [] {
    std::FILE* mark = std::fopen(MARK, "w");
    return mark && !std::fclose(mark);
}();

}  // namespace

#ifdef REGISTERS_ITSELF  // as REGISTER_TENSORRT_PLUGIN does
struct Registry {
    bool (**methods)(Registry*, Any, const char*);
};
extern "C" Registry* getPluginRegistry();
const bool registered = getPluginRegistry()->methods[REGISTERS_ITSELF](getPluginRegistry(), creators[0], "");
#else
extern "C" void setLoggerFinder(Any) {}
extern "C" Creator** getCreators(int& count) { return count = 1, creators; }
#endif
