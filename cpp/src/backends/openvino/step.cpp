#include "backends/openvino/step.hpp"

#include <algorithm>

#include "backends/split.hpp"

namespace tsubu::core::ov {
namespace {

constexpr size_t most_lanes = 2;
// Each compiled layout has its own copies of the weights, which take about three times the size of their file. The two
// latest layouts are kept, and more while all fit in this.
constexpr uint64_t kept_bytes = 1 << 29, copies = 3;

// Only the text's length is left to vary.
Sizes fixed_among(const Sizes& sizes) {
    Sizes fixed;
    for (const char* axis : {"images", "rows", "prompts", "patches"})
        fixed[axis] = sizes.contains(axis) ? sizes.at(axis) : 1;
    return fixed;
}

}  // namespace

Step::Step(Compiler compiler, int64_t patches)
    : compiler_(std::move(compiler)),
      most_(std::clamp<uint64_t>(kept_bytes / (copies * compiler_.weights() + 1), 2, 32)) {
    compiler_.read_files();
    lanes_for({fixed_among({{"patches", patches}}), most_lanes}, true);
}

Tensors Step::operator()(const Tensors& inputs, bool in_service) {
    const std::vector<Tensors> pieces = pieces_of(compiler_.stage, inputs);
    const Layout layout{fixed_among(compiler_.stage.sizes(pieces.front())), std::min(pieces.size(), most_lanes)};
    // The first-load check runs a lone row in every bucket, which few calls do.
    const Lanes& lanes = lanes_for(layout, in_service || layout.lanes > 1);
    kept_ = in_service ? most_ : most_ - 1;
    const size_t at_once = std::min(lanes.size(), size_t(compiler_.threads));
    std::vector<Tensors> results;
    try {
        for (size_t first = 0; first < pieces.size(); first += at_once) {
            const auto part = std::span(pieces).subspan(first, std::min(at_once, pieces.size() - first));
            std::ranges::move(lanes.infer(part), std::back_inserter(results));
        }
    } catch (...) {
        compiled_.clear();
        throw;
    }
    return joined(compiler_.stage, inputs, results);
}

const Lanes& Step::lanes_for(const Layout& layout, bool keep) {
    const auto found = std::ranges::find_if(compiled_, [&](const auto& entry) { return entry.first == layout; });
    if (found != compiled_.end()) {
        compiled_.splice(compiled_.begin(), compiled_, found);
    } else {
        if (compiled_.size() >= kept_) compiled_.pop_back();
        compiled_.emplace_front(layout, compiler_(layout, keep));
    }
    return compiled_.front().second;
}

}  // namespace tsubu::core::ov
