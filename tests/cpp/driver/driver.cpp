// Lets the tests make any sequence of calls on one Engine. Each line of input is a call, with tabs between its words,
// and is answered by one line: the code, the message, the hint and a result.
#include <enginesmith/engine.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <map>
#include <sstream>

#include "npy.h"

using namespace enginesmith;

namespace {

Engine engine;
std::map<std::string, NpyArray> arrays;

// "#2" is a position, and anything else a name.
TensorId idOf(const std::string& word) { return word[0] == '#' ? TensorId(std::stoi(word.substr(1))) : TensorId(word); }

Status call(const std::vector<std::string>& words, std::ostream& result) {
    const std::string& verb = words.at(0);
    if (verb == "open") return engine.open(words.at(1), {std::stoi(words.at(2)), 1, words.size() > 3 ? words[3] : ""});
    if (verb == "load") return engine.load();
    if (verb == "run") return engine.run();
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
        return status.ok() ? engine.setInputData(idOf(words.at(2)), view.type, view.bytes, view.byteSize()) : status;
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
}
