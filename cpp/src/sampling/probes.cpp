#include "sampling/probes.hpp"

#include <algorithm>
#include <cmath>
#include <fstream>

#include "cache.hpp"
#include "error.hpp"
#include "sampling/stages.hpp"

namespace tsubu::core {
namespace {

// Relative L2 distance of the worst item on the first axis, so that a batch can't hide one wrong item.
double distance(const Tensor& result, const Tensor& reference) {
    if (result.shape != reference.shape || result.dtype != reference.dtype) return INFINITY;
    double worst = 0;
    for (int64_t item = 0; item < reference.shape[0]; ++item) {
        const auto found = result[item].numbers(), wanted = reference[item].numbers();
        double error = 0, norm = 0;
        for (size_t at = 0; at < wanted.size(); ++at) {
            error += std::pow(found[at] - wanted[at], 2);
            norm += std::pow(wanted[at], 2);
        }
        if (!std::isfinite(error)) return INFINITY;
        worst = std::max(worst, std::sqrt(error) / std::max(std::sqrt(norm), 1e-30));
    }
    return worst;
}

// Through the bundle's own tokenizer, tables and loop.
double run_call(Bundle& bundle, const Tokenizer& tokenizer, Stages& stages, const StoredCall& call) {
    tsubu_request request = tsubu_default_request();
    request.prompt = call.prompt.c_str();
    request.negative_prompt = call.negative_prompt.c_str();
    request.sampler = call.sampler.c_str();
    request.size = call.size;
    request.original_size = call.original_size;
    request.crop_left = call.crop_left;
    request.steps = call.steps;
    request.guidance = call.guidance;
    request.seed = &call.seed;
    request.tolerance = &call.tolerance;
    try {
        const Job job = plan(request, bundle.manifest, tokenizer);
        Tensor found = stages.sample(job, stages.encode(job), 0, 1, nullptr).front().patches;
        Tensor wanted = bundle.table(call.patches);
        for (Tensor* state : {&found, &wanted}) state->shape.insert(state->shape.begin(), 1);
        return distance(found, wanted);
    } catch (const Failure& failure) {
        if (failure.status == TSUBU_ERROR_NUMERICAL) return INFINITY;
        if (failure.status != TSUBU_ERROR_REQUEST) throw;
        fail_bundle(bundle.folder.string(), " is damaged: it refuses its own check (", failure.what(), ")");
    }
}

// Empty if the user has no cache folder.
std::filesystem::path receipt_path(const Backend& backend) {
    if (cache::root().empty()) return {};
    const std::string& manifest = backend.bundle.manifest.checksum;
    return cache::root() / "verified" /
           checksum(concat(tsubu_version(), backend.target.backend, backend.fingerprint(), manifest));
}

}  // namespace

void check_once(Backend& backend, const Tokenizer& tokenizer) {
    Bundle& bundle = backend.bundle;
    const Target& target = backend.target;
    if (std::ranges::count(target.verified_on, backend.fingerprint())) return;
    const auto receipt = receipt_path(backend);
    std::error_code ignored;  // with no writable cache, the next load checks again
    if (std::filesystem::exists(receipt, ignored)) return;
    const auto require = [&](const std::string& stage, const std::string& output, const std::string& label,
                             double found, double limit) {
        if (found <= limit) return;
        fail(TSUBU_ERROR_BACKEND, "the ", stage, " stage is wrong on ", backend.fingerprint(), ": its ", output, " (",
             label, ") is ", found, " from PyTorch's, past the limit of ", limit, ". ",
             bundle.build_here(target.backend), ", or choose another back end");
    };
    for (Probe probe : bundle.manifest.probes) {
        const std::string& precision = target.stages.at(probe.stage).precision;
        if (!probe.limits.contains(precision)) continue;
        Tensors results = backend.run(probe.stage, bundle.tables(probe.inputs));
        for (const auto& [name, limit] : probe.limits[precision]) {
            const double found = distance(results[name], bundle.table(probe.outputs[name]));
            require(probe.stage, name, probe.label, found, limit);
        }
    }
    Stages stages(backend);
    for (StoredCall call : bundle.manifest.calls) {
        if (!call.limits.contains(target.precision)) continue;
        const auto label =
            concat(call.size.width, 'x', call.size.height, ", ", call.steps, ' ', call.sampler, " steps");
        require("pipeline", "latent", label, run_call(bundle, tokenizer, stages, call), call.limits[target.precision]);
    }
    std::filesystem::create_directories(receipt.parent_path(), ignored);
    std::ofstream{receipt};
}

}  // namespace tsubu::core
