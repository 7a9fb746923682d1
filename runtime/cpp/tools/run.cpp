// enginesmith-run: run a bundle on .npy files. It uses only the public API, so it also serves as an example.
#include <enginesmith/engine.h>

#include <cctype>
#include <charconv>
#include <cstdio>
#include <filesystem>
#include <iostream>
#include <sstream>

#include "npy.h"

namespace {

using namespace enginesmith;
namespace fs = std::filesystem;

constexpr const char* HELP = R"(Usage: enginesmith-run BUNDLE [NAME=]INPUT.npy... [OPTIONS]

Run a bundle on inputs given by position or by name, and print each output's type and shape.

Options:
  --output-dir DIR     Write each output to DIR/<name>.npy.
  --ranges             Print the inputs' ranges and do not run. Needs no GPU.
  --gpu N              The GPU of a TensorRT engine. [default: 0]
  --plugin LIB.so      A plugin library that the engine was compiled with. Repeatable.
  --threads N          The threads of a cpu engine. [default: one for each core]
  --onnxruntime FILE   The libonnxruntime to load.
  -h, --help           Show this message and exit.

Example:
  enginesmith-run model.tgz features.npy coords=coords.npy --output-dir out
)";

struct Arguments {
    std::string bundle;
    std::vector<std::string> inputs;
    std::string outputDir;
    bool ranges = false;
    bool help = false;
    Options options;
};

void check(const Status& status) {
    if (!status.ok()) throw status;
}

[[noreturn]] void badUsage(const std::string& message) {
    throw Status(ERROR_INVALID_INPUT, message, "see enginesmith-run --help");
}

template <typename Predicate>
std::string escape(const std::string& text, const char* format, Predicate isSafe) {
    std::string escaped;
    for (const unsigned char letter : text) {
        char code[8];
        std::snprintf(code, sizeof(code), isSafe(letter) ? "%c" : format, letter);
        escaped += code;
    }
    return escaped;
}

// Names come from the model, and must not act on the terminal or as paths.
std::string printable(const std::string& text) {
    return escape(text, "\\x%02x", [](int letter) { return letter == '\n' || !std::iscntrl(letter); });
}

std::string fileName(const std::string& output) {
    const auto isSafe = [](int letter) { return letter != '/' && letter != '%' && !std::iscntrl(letter); };
    return escape(output, "%%%02X", isSafe) + ".npy";
}

int parseNumber(const std::string& option, const std::string& text) {
    int number = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    if (error != std::errc() || *end || number < 0) badUsage(option + " takes a whole number, not '" + text + "'");
    return number;
}

Arguments parseArguments(const std::vector<std::string>& words) {
    Arguments arguments;
    for (std::size_t next = 0; next < words.size();) {
        const std::string& word = words[next++];
        const std::size_t equals = word.find('=');
        const std::string option = word.substr(0, equals);
        const auto value = [&] {
            if (equals != std::string::npos) return word.substr(equals + 1);
            if (next == words.size()) badUsage(option + " needs a value");
            return words[next++];
        };
        if (word == "-h" || word == "--help") {
            arguments.help = true;
        } else if (word == "--ranges") {
            arguments.ranges = true;
        } else if (option == "--output-dir") {
            arguments.outputDir = value();
        } else if (option == "--gpu") {
            arguments.options.gpu = parseNumber(option, value());
        } else if (option == "--plugin") {
            arguments.options.plugins.push_back(value());
        } else if (option == "--threads") {
            arguments.options.threads = parseNumber(option, value());
        } else if (option == "--onnxruntime") {
            arguments.options.onnxRuntimeLibrary = value();
        } else if (word[0] == '-') {
            badUsage("unknown option " + word);
        } else if (arguments.bundle.empty()) {
            arguments.bundle = word;
        } else {
            arguments.inputs.push_back(word);
        }
    }
    if (arguments.bundle.empty() && !arguments.help) badUsage("no bundle is given");
    return arguments;
}

std::string describeRanges(const Engine& engine, std::size_t input, std::optional<std::size_t> profile) {
    std::vector<DimRange> ranges;
    check(engine.getInputDimsRange(input, ranges, profile));
    std::ostringstream text;
    const char* separator = "";
    for (const DimRange& range : ranges) {
        text << std::exchange(separator, ", ") << "(" << range.min << ", " << range.max << ")";
    }
    return "[" + text.str() + "]";
}

void printRanges(const Engine& engine) {
    const std::vector<TensorInfo> inputs = engine.inputs();
    for (std::size_t input = 0; input < inputs.size(); ++input) {
        std::cout << printable(inputs[input].name) << " " << toString(inputs[input].type) << " "
                  << describeRanges(engine, input, std::nullopt) << "\n";
        for (std::size_t profile = 0; engine.profileCount() > 1 && profile < engine.profileCount(); ++profile) {
            std::cout << "  profile " << profile << " " << describeRanges(engine, input, profile) << "\n";
        }
    }
}

// The path of each input, in the engine's order.
std::vector<std::string> matchInputs(const std::vector<TensorInfo>& inputs, const std::vector<std::string>& words) {
    std::string names;
    for (const TensorInfo& input : inputs) names += (names.empty() ? "" : ", ") + input.name;
    const auto refuse = [&](const std::string& message) {
        throw Status(ERROR_INVALID_INPUT, message, "give one .npy file for each of: " + names);
    };
    std::vector<std::string> paths(inputs.size());
    std::size_t position = 0;
    for (const std::string& word : words) {
        std::size_t index = 0;
        while (index < inputs.size() && word.rfind(inputs[index].name + "=", 0) != 0) ++index;
        const bool isNamed = index < inputs.size();
        if (!isNamed) index = position++;
        if (index >= inputs.size()) refuse("there are too many inputs, from " + word + " on");
        if (!paths[index].empty()) refuse("the input " + inputs[index].name + " is given twice");
        paths[index] = isNamed ? word.substr(inputs[index].name.size() + 1) : word;
    }
    for (std::size_t index = 0; index < inputs.size(); ++index) {
        if (paths[index].empty()) refuse("the input " + inputs[index].name + " is missing");
    }
    return paths;
}

// All are written before any takes its name, so a failure leaves no partial result.
void writeOutputs(const Engine& engine, const fs::path& folder) {
    const auto staged = [&](const TensorInfo& output) { return folder / ("." + fileName(output.name) + ".partial"); };
    fs::create_directories(folder);
    try {
        for (const TensorInfo& output : engine.outputs()) {
            TensorView view;
            check(engine.getOutput(output.name, view));
            writeNpy(staged(output), view);
        }
        for (const TensorInfo& output : engine.outputs()) fs::rename(staged(output), folder / fileName(output.name));
    } catch (...) {
        std::error_code ignored;
        for (const TensorInfo& output : engine.outputs()) fs::remove(staged(output), ignored);
        throw;
    }
}

void runOnFiles(Engine& engine, const Arguments& arguments) {
    std::vector<NpyArray> arrays;
    for (const std::string& path : matchInputs(engine.inputs(), arguments.inputs)) arrays.push_back(readNpy(path));
    for (std::size_t input = 0; input < arrays.size(); ++input) {
        const NpyArray& array = arrays[input];
        check(engine.setInputData(input, array.type, array.bytes.data(), array.bytes.size()));
        check(engine.setInputShape(input, array.shape));
    }
    check(engine.run());
    if (!arguments.outputDir.empty()) writeOutputs(engine, arguments.outputDir);
    for (const TensorInfo& output : engine.outputs()) {
        TensorView view;
        check(engine.getOutput(output.name, view));
        std::cout << printable(output.name) << " " << toString(view.type) << " " << toString(view.shape) << "\n";
    }
}

int report(const Status& status) {
    std::ostringstream text;
    text << "error: " << status << "\n";
    std::cerr << printable(text.str());
    return status == ERROR_EXECUTION_FAILED || status == ERROR_CAPACITY_EXCEEDED ? 1 : 2;
}

}  // namespace

int main(int argc, char** argv) {
    try {
        const Arguments arguments = parseArguments({argv + 1, argv + argc});
        if (arguments.help) {
            std::cout << HELP;
            return 0;
        }
        Engine engine;
        check(engine.open(arguments.bundle, arguments.options));
        if (arguments.ranges) {
            printRanges(engine);
        } else {
            runOnFiles(engine, arguments);
        }
        return 0;
    } catch (const Status& status) {
        return report(status);
    } catch (const std::exception& error) {
        return report({ERROR_INVALID_INPUT, error.what(), "check the path; inputs are files that numpy.save wrote"});
    }
}
