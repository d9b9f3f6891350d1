#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <fstream>

#include "backend.hpp"
#include "error.hpp"

namespace tsubu::core {
namespace {

// Relative L2 distance of the worst item on the first axis, so that a batch can't hide one wrong item.
double distance(const Tensor& result, const Tensor& reference) {
    if (result.shape != reference.shape || result.dtype != reference.dtype) return INFINITY;
    double worst = 0;
    for (int64_t item = 0; item < reference.shape[0]; ++item) {
        const auto found = result[item].values(), wanted = reference[item].values();
        double error = 0, norm = 0;
        for (size_t at = 0; at < wanted.size(); ++at) {
            error += std::pow(double(found[at]) - wanted[at], 2);
            norm += std::pow(double(wanted[at]), 2);
        }
        if (!std::isfinite(error)) return INFINITY;
        worst = std::max(worst, std::sqrt(error) / std::max(std::sqrt(norm), 1e-30));
    }
    return worst;
}

// Empty if the user has no cache folder.
std::filesystem::path receipt_path(const Bundle& bundle, const Backend& backend) {
    const char *cache = std::getenv("XDG_CACHE_HOME"), *home = std::getenv("HOME");
    const std::filesystem::path root = cache && *cache ? cache : home ? concat(home, "/.cache") : "";
    if (!root.is_absolute()) return {};
    const std::string manifest = checksum_file(bundle.folder / "manifest.json");
    return root / "tsubu/verified" / checksum(concat(tsubu_version(), backend.name, backend.fingerprint(), manifest));
}

}  // namespace

void check_once(Bundle& bundle, const Target& target, Backend& backend) {
    if (std::ranges::count(target.verified_on, backend.fingerprint())) return;
    const auto receipt = receipt_path(bundle, backend);
    std::error_code ignored;  // with no writable cache, the next load checks again
    if (std::filesystem::exists(receipt, ignored)) return;
    for (Probe probe : bundle.manifest.probes) {
        Tensors results = backend.run(probe.stage, bundle.tables(probe.inputs));
        for (const auto& [name, limit] : probe.limits[backend.precision]) {
            if (const double found = distance(results[name], bundle.table(probe.outputs[name])); found > limit) {
                fail(TSUBU_ERROR_BACKEND, "the ", stage_names[probe.stage], " stage is wrong on ",
                     backend.fingerprint(), ": its ", name, " (", probe.label, ") is ", found,
                     " from PyTorch's, past the limit of ", limit,
                     ". Run `tsubu-export build` on this machine, or choose another back end");
            }
        }
    }
    std::filesystem::create_directories(receipt.parent_path(), ignored);
    std::ofstream{receipt};
}

}  // namespace tsubu::core
