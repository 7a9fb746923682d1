// race BUNDLE ONNX TOKENS ROUNDS: prints the median CPU seconds of a run through Engine and of a bare ONNX Runtime
// call, taken in turn on one thread. The model takes int64 inputs of shape [1, TOKENS], and its first output is float.
#include <enginesmith/engine.h>
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <ctime>
#include <iostream>

using namespace enginesmith;

namespace {

constexpr int WARM_UP = 10;

void check(const Status& status) {
    if (!status.ok()) throw std::runtime_error(status.message());
}

std::vector<const char*> namesOf(const std::vector<TensorInfo>& tensors) {
    std::vector<const char*> names;
    for (const TensorInfo& tensor : tensors) names.push_back(tensor.name.c_str());
    return names;
}

template <typename Call>
double seconds(const Call& call) {
    const std::clock_t start = std::clock();
    call();
    return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

double median(std::vector<double> times) {
    std::sort(times.begin() + WARM_UP, times.end());
    return times[(WARM_UP + times.size()) / 2];
}

}  // namespace

int main(int argc, char** argv) {
    const std::vector<std::string> words(argv + 1, argv + argc);
    const Shape shape = Shape::make(1, std::stoi(words.at(2)));
    std::vector<std::int64_t> ones(shape.elementCount(), 1);

    Engine engine;
    Options oneThread;
    oneThread.threads = 1;
    check(engine.open(words.at(0), oneThread));
    const std::vector<TensorInfo> inputs = engine.inputs(), outputs = engine.outputs();
    float ourResult = 0;
    const auto ours = [&] {
        for (std::size_t input = 0; input < inputs.size(); ++input) {
            check(engine.setInputShape(input, shape));
            check(engine.setInputData(input, ones));
        }
        check(engine.run());
        TensorView view;
        check(engine.getOutput(0, view));
        ourResult = *view.data<float>();
    };

    Ort::Env environment(ORT_LOGGING_LEVEL_ERROR, "bare");
    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(1);
    Ort::Session session(environment, words.at(1).c_str(), options);
    const std::vector<const char*> inputNames = namesOf(inputs), outputNames = namesOf(outputs);
    const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
    std::vector<Ort::Value> feeds;
    while (feeds.size() < inputs.size()) {
        feeds.push_back(Ort::Value::CreateTensor(memory, ones.data(), ones.size(), shape.dims().data(), shape.rank()));
    }
    float bareResult = 1;
    const auto bare = [&] {
        const auto results = session.Run(Ort::RunOptions{nullptr}, inputNames.data(), feeds.data(), feeds.size(),
                                         outputNames.data(), outputNames.size());
        bareResult = *results[0].GetTensorData<float>();
    };

    std::vector<double> ourTimes, bareTimes;
    for (int round = 0; round < WARM_UP + std::stoi(words.at(3)); ++round) {
        ourTimes.push_back(seconds(ours));
        bareTimes.push_back(seconds(bare));
    }
    if (ourResult != bareResult) throw std::runtime_error("the two give different results");
    std::cout << median(ourTimes) << " " << median(bareTimes) << " " << Ort::GetVersionString() << "\n";
}
