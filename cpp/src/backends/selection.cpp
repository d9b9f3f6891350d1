#include <algorithm>
#include <set>

#include "backend.hpp"
#include "error.hpp"
#include "unicode.hpp"

namespace tsubu::core {
namespace {

Opener* find_opener(const std::string& name) {
#ifdef TSUBU_CPU
    if (name == "cpu") return open_cpu;
#endif
#ifdef TSUBU_CUDA
    if (name == "cuda") return open_cuda;
#endif
#ifdef TSUBU_TENSORRT
    if (name == "tensorrt") return open_tensorrt;
#endif
    if (name == "openvino") fail(TSUBU_ERROR_BACKEND, "openvino runs only in the Python runtime; use cpu here");
    if (name == "cpu" || name == "cuda" || name == "tensorrt") {
        fail(TSUBU_ERROR_BACKEND, "this libtsubu was built without ", name, "; add it to CMake's TSUBU_BACKENDS");
    }
    fail(TSUBU_ERROR_REQUEST, "there is no back end '", printable(name, 40),
         "'; choose from auto, tensorrt, cuda, cpu");
}

std::unique_ptr<Backend> open_backend(Bundle& bundle, const Tokenizer& tokenizer, const std::string& name,
                                      const tsubu_options& options) {
    Opener* opener = find_opener(name);
    std::vector<Target> built = bundle.manifest.targets;
    std::erase_if(built, [&](const Target& target) { return target.backend != name; });
    if (built.empty()) {
        fail(TSUBU_ERROR_BACKEND, bundle.folder.string(), " has no files for ", name, ". ", bundle.build_here(name));
    }
    try {
        auto backend = opener(bundle, built, options);
        backend->name = name;
        check_once(bundle, tokenizer, *std::ranges::find(built, backend->precision, &Target::precision), *backend);
        return backend;
    } catch (const std::bad_alloc&) {
        fail(TSUBU_ERROR_MEMORY, "the ", name, " back end has too little memory to start", more_memory);
    }
}

}  // namespace

std::unique_ptr<Backend> choose_backend(Bundle& bundle, const Tokenizer& tokenizer, const tsubu_options& options,
                                        std::string& skipped) {
    const std::string name = options.backend ? options.backend : "auto";
    if (name != "auto") return open_backend(bundle, tokenizer, name, options);
    std::set<std::string> tried;
    tsubu_status status = TSUBU_ERROR_BACKEND;
    for (const Target& target : bundle.manifest.targets) {
        if (!tried.insert(target.backend).second) continue;
        try {
            return open_backend(bundle, tokenizer, target.backend, options);
        } catch (const Failure& failure) {
            status = failure.status;
            if (status != TSUBU_ERROR_BACKEND && status != TSUBU_ERROR_MEMORY) throw;
            append(skipped, target.backend + ": " + printable(failure.what()), " | ");
        }
    }
    fail(status, "no back end can run ", bundle.folder.string(), ". ", skipped);
}

}  // namespace tsubu::core
