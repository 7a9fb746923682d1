// Lets the tests make any sequence of calls on one Engine. Each line of input is a call, with tabs between its words,
// and is answered by one line: the code, the message, the hint and a result.
#include <cuda_runtime_api.h>
#include <enginesmith/engine.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <map>
#include <sstream>

#include "npy.h"

using namespace enginesmith;

extern "C" int cuCtxPopCurrent_v2(void**);

namespace {

Engine engine;
std::map<std::string, State> states;
std::map<std::string, NpyArray> arrays;
std::string warnings;
std::vector<std::string> plugins;

// The caller's side of the stand-in's GPU, whose memory the host can read. Nothing of it is current between calls.
struct OnGpu {
    explicit OnGpu(int gpu = 1) { cudaSetDevice(gpu); }
    ~OnGpu() { cuCtxPopCurrent_v2(nullptr); }
};

cudaStream_t callersStream = nullptr;
std::vector<std::pair<void*, int>> deviceMemory;

char* allocate(std::size_t bytes, int gpu = 1) {
    const OnGpu current(gpu);
    cudaMalloc(&deviceMemory.emplace_back(nullptr, gpu).first, bytes);
    standInTake("allocations");
    return static_cast<char*>(deviceMemory.back().first);
}

void* stream() {
    const OnGpu current;
    if (!callersStream) cudaStreamCreateWithFlags(&callersStream, cudaStreamNonBlocking);
    return callersStream;
}

// "#2" is a position, and anything else a name.
TensorId idOf(const std::string& word) { return word[0] == '#' ? TensorId(std::stoi(word.substr(1))) : TensorId(word); }

Status call(const std::vector<std::string>& words, std::ostream& result) {
    const std::string& verb = words.at(0);
    if (verb == "open") {
        states.clear();
        const auto hear = [](const std::string& text) { warnings += text; };
        return engine.open(words.at(1), {std::stoi(words.at(2)), 1, words.size() > 3 ? words[3] : "", hear, plugins});
    }
    if (verb == "plugins") return plugins.assign(words.begin() + 1, words.end()), Status();
    if (verb == "load") return engine.load();
    if (verb == "run") return words.size() > 1 ? engine.run(states[words[1]]) : engine.run();
    if (verb == "enqueue")
        return words.size() > 1 ? engine.enqueue(states[words[1]], stream()) : engine.enqueue(stream());
    if (verb == "finish") return engine.finish();
    if (verb == "accept-partial") return engine.acceptPartial();
    if (verb == "start") return engine.start(states[words.at(1)]);
    if (verb == "reset") return states[words.at(1)].reset();
    if (verb == "set") {
        const NpyArray array = readNpy(words.at(3));
        return states[words[1]].set(idOf(words[2]), {array.type, array.shape, array.bytes.data()});
    }
    if (verb == "get") {
        TensorView view;
        const Status status = states[words.at(1)].get(idOf(words.at(2)), view);
        if (status.ok()) writeNpy(words.at(3), view);
        return status;
    }
    if (verb == "device-data") {  // the input, its file, an offset from the alignment, and the GPU
        const NpyArray array = readNpy(words.at(2));
        char* memory = allocate(array.bytes.size() + 256, std::stoi(words.at(4))) + std::stoi(words[3]);
        std::memcpy(memory, array.bytes.data(), array.bytes.size());
        return engine.setInputDeviceData(idOf(words[1]), array.type, memory, array.bytes.size());
    }
    if (verb == "device-buffer") {  // the output, its bytes, and an offset
        const std::size_t bytes = std::stoul(words.at(2));
        char* memory = allocate(bytes + 256) + std::stoi(words.at(3));
        result << static_cast<void*>(memory);
        return engine.setOutputDeviceBuffer(idOf(words[1]), memory, bytes);
    }
    if (verb == "where") {
        TensorView view;
        const Status status = engine.getOutput(idOf(words.at(1)), view);
        result << (view.onDevice ? "device " : "host ") << view.bytes << " " << view.size();
        return status;
    }
    if (verb == "shape") {
        std::vector<std::int64_t> dims;
        for (std::size_t index = 2; index < words.size(); ++index) dims.push_back(std::stoll(words[index]));
        return engine.setInputShape(idOf(words.at(1)), Shape(dims));
    }
    if (verb == "data") {
        const NpyArray& array = arrays[words.at(1)] = readNpy(words.at(2));
        return engine.setInputData(idOf(words[1]), array.type, array.bytes.data(), array.bytes.size());
    }
    if (verb == "feed-back") {
        TensorView view;
        const Status status = engine.getOutput(idOf(words.at(1)), view);
        if (!status.ok()) return status;
        if (view.onDevice) return engine.setInputDeviceData(idOf(words.at(2)), view.type, view.bytes, view.byteSize());
        return engine.setInputData(idOf(words.at(2)), view.type, view.bytes, view.byteSize());
    }
    if (verb == "output") {
        TensorView view;
        const Status status = engine.getOutput(idOf(words.at(1)), view);
        if (status.ok()) writeNpy(words.at(2), view);
        return status;
    }
    if (verb == "range") {
        std::vector<DimRange> ranges;
        const Status status = words.size() > 2 ? engine.getInputDimsRange(idOf(words[1]), ranges, std::stoul(words[2]))
                                               : engine.getInputDimsRange(idOf(words.at(1)), ranges);
        for (const DimRange& range : ranges) result << range.min << "," << range.max << " ";
        return status;
    }
    if (verb == "outputs") {
        for (const TensorInfo& output : engine.outputs()) result << output.name << " ";
    } else if (verb == "flags") {
        result << (engine.reran() ? "reran " : "") << (engine.truncated() ? "truncated" : "");
    } else if (verb == "count") {
        for (std::size_t index = 1; index < words.size(); ++index) result << standInTake(words[index].c_str()) << " ";
    } else if (verb == "warnings") {
        result << std::exchange(warnings, {});
    } else if (verb == "free-inputs") {
        arrays.clear();
    } else if (verb == "setenv") {
        setenv(words.at(1).c_str(), words.at(2).c_str(), 1);
    } else {
        std::abort();
    }
    return {};
}

std::string oneLine(std::string text) {
    std::replace_if(text.begin(), text.end(), [](char letter) { return letter == '\n' || letter == '\t'; }, ' ');
    return text;
}

}  // namespace

int main() {
    for (std::string line; std::getline(std::cin, line);) {
        std::istringstream stream(line);
        std::vector<std::string> words;
        for (std::string word; std::getline(stream, word, '\t');) words.push_back(word);
        std::ostringstream result;
        const Status status = call(words, result);
        std::cout << toString(status.code()) << "\t" << oneLine(status.message()) << "\t" << oneLine(status.hint())
                  << "\t" << result.str() << std::endl;
    }
    engine = Engine();
    states.clear();
    for (const auto& [memory, gpu] : deviceMemory) OnGpu{gpu}, cudaFree(memory);
    if (callersStream) OnGpu{}, cudaStreamDestroy(callersStream);
}
