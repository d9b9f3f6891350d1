#include "sampling/selection.hpp"

#include <algorithm>
#include <set>

#include "error.hpp"
#include "sampling/probes.hpp"
#include "text/unicode.hpp"

namespace tsubu::core {
namespace {

Opener* find_opener(const std::string& name) {
#ifdef TSUBU_CPU
    if (name == "cpu") return open_cpu;
#endif
#ifdef TSUBU_CUDA
    if (name == "cuda") return open_cuda;
#endif
#ifdef TSUBU_OPENVINO
    if (name == "openvino") return open_openvino;
#endif
#ifdef TSUBU_TENSORRT
    if (name == "tensorrt") return open_tensorrt;
#endif
    if (std::ranges::count(backend_names, name)) {
        fail(TSUBU_ERROR_BACKEND, "this libtsubu was built without ", name, "; add it to CMake's TSUBU_BACKENDS");
    }
    fail(TSUBU_ERROR_REQUEST, "there is no back end '", printable(name, 40),
         "'; choose from auto, tensorrt, cuda, openvino, cpu");
}

// In the bundle's order, but those whose files are here come first.
Targets targets_for(const Bundle& bundle, const std::string& name) {
    Targets built;
    for (const Target& target : bundle.manifest.targets) {
        if (target.backend == name) built.push_back(&target);
    }
    std::ranges::stable_partition(built, [&](const Target* target) { return bundle.has_files(*target); });
    return built;
}

std::unique_ptr<Backend> open_backend(Bundle& bundle, const Tokenizer& tokenizer, const std::string& name,
                                      const tsubu_options& options) {
    Opener* opener = find_opener(name);
    const Targets built = targets_for(bundle, name);
    if (built.empty()) {
        fail(TSUBU_ERROR_BACKEND, bundle.folder.string(), " has no files for ", name, ". ", bundle.build_here(name));
    }
    try {
        auto backend = opener(bundle, built, options);
        check_once(*backend, tokenizer);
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
            const bool absent = dynamic_cast<const AbsentFile*>(&failure);
            if (status != TSUBU_ERROR_BACKEND && status != TSUBU_ERROR_MEMORY && !absent) throw;
            append(skipped, target.backend + ": " + printable(failure.what()), " | ");
        }
    }
    fail(status, "no back end can run ", bundle.folder.string(), ". ", skipped);
}

}  // namespace tsubu::core
