// tsubu-generate: one prompt to one PNG file.
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <cstdio>
#include <filesystem>
#include <iostream>
#include <tsubu/tsubu.hpp>

namespace fs = std::filesystem;

namespace {

// Plain decimal only: CLI11 would read a seed of 010 as 8.
template <class Number>
Number parse(const std::string& option, const std::string& text) {
    Number value{};
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || end != text.data() + text.size()) {
        throw std::runtime_error(option + " can't be '" + text + "'; see --help");
    }
    return value;
}

tsubu_size parse_size(const std::string& text) {
    const size_t cross = text.find_first_of("xX");
    if (cross != text.npos) {
        const tsubu_size size{parse<int32_t>("the width", text.substr(0, cross)),
                              parse<int32_t>("the height", text.substr(cross + 1))};
        if (size.width > 0 && size.height > 0) return size;
    }
    throw std::runtime_error("'" + text + "' is not a size; write WIDTHxHEIGHT, such as 512x512");
}

// Never replaces a file: a name that is taken gets a number.
fs::path save(const fs::path& wanted, std::string_view bytes) {
    fs::path path = wanted;
    std::FILE* file;
    for (int number = 2; !(file = std::fopen(path.c_str(), "wbx")); ++number) {
        if (errno != EEXIST) throw std::system_error(errno, std::generic_category(), "can't write " + path.string());
        path.replace_filename(wanted.stem().string() + "-" + std::to_string(number) + wanted.extension().string());
    }
    const bool written = std::fwrite(bytes.data(), 1, bytes.size(), file) == bytes.size();
    if (std::fclose(file) == 0 && written) return path;
    const std::system_error error(errno, std::generic_category(), "can't write " + path.string());
    fs::remove(path);
    throw error;
}

void generate(const std::string& bundle, const std::string& backend, const tsubu::Request& request,
              const fs::path& out) {
    if (CLI::detail::to_lower(out.extension()) != ".png")
        throw std::runtime_error("tsubu writes PNG; name a .png file");
    // The place is tried first, so that no picture is made only to be lost.
    if (out.has_parent_path()) fs::create_directories(out.parent_path());
    fs::remove(save(out, ""));

    tsubu_options options = tsubu_default_options();
    options.backend = backend.c_str();
    const tsubu::Pipeline pipeline(bundle, options);
    const tsubu::Result result = pipeline.generate(request);

    const tsubu_info& info = pipeline.info();
    if (*info.skipped) std::cerr << "using " << info.backend << ", not " << info.skipped << '\n';
    if (const size_t dropped = result[0].dropped_tokens) {
        std::cerr << "warning: a prompt is truncated to " << TSUBU_MAX_TOKENS - 1 << " tokens; " << dropped
                  << " were cut off\n";
    }
    std::cerr << bundle << " on " << info.backend << " (" << info.precision << ", " << info.device << "), seed "
              << result[0].seed << '\n';
    std::cout << save(out, result.png(0)).string() << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
    std::string bundle, out, backend = "auto";
    tsubu::Request request;
    CLI::App app("Makes a picture from a prompt, and prints its path.");
    const auto number = [&](const std::string& option, auto& value, const char* help) {
        const auto read = [&value, option](const std::string& text) {
            value = parse<std::remove_reference_t<decltype(value)>>(option, text);
        };
        return app.add_option_function<std::string>(option, read, help)->type_name("NUMBER");
    };
    uint64_t seed = 0;
    app.set_version_flag("--version", tsubu_version());
    app.add_option("BUNDLE", bundle, "A folder from `tsubu-export build`.")->required();
    app.add_option("PROMPT", request.prompt, "What to draw.")->required();
    app.add_option("OUT", out, "A .png file. Nothing is replaced: a name that is taken gets a number.")->required();
    app.add_option("--backend", backend, "auto, tensorrt, cuda or cpu.");
    app.add_option_function<std::string>(
        "--size", [&](const std::string& text) { request.size = parse_size(text); },
        "WIDTHxHEIGHT, one of the bundle's buckets.");
    const CLI::Option* seeded = number("--seed", seed, "From 0 to 2^64 - 1. Default: a random one.");
    number("--steps", request.steps, "A whole number. Default: 28.");
    number("--cfg", request.guidance, "The guidance scale. Default: 4.");
    app.add_option("--negative-prompt", request.negative_prompt, "What to steer away from.");
    app.add_option("--sampler", request.sampler, "heun, euler or multistep.");
    CLI11_PARSE(app, argc, argv);

    if (*seeded) request.seed = seed;
    if (isatty(STDERR_FILENO)) {
        request.progress = [](int32_t done, int32_t total) {
            std::cerr << (done < total ? "step " + std::to_string(done) + "/" + std::to_string(total) + "\r"
                                       : "\033[K");
            return true;
        };
    }
    generate(bundle, backend, request, out);
} catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
}
