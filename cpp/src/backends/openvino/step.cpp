#include "backends/openvino/step.hpp"

#include <algorithm>

#include "backends/split.hpp"

namespace tsubu::core::ov {
namespace {

constexpr size_t most_lanes = 2;
// Each compiled layout has its own copy of the weights. The most recent are kept, up to about this.
constexpr uint64_t kept_bytes = 1 << 29;

// Only the text's length is left to vary.
Sizes fixed_among(const Sizes& sizes) {
    Sizes fixed;
    for (const char* axis : {"images", "rows", "prompts", "patches"})
        fixed[axis] = sizes.contains(axis) ? sizes.at(axis) : 1;
    return fixed;
}

}  // namespace

Step::Step(Compiler compiler, int64_t patches)
    : compiler_(std::move(compiler)), most_(std::clamp<uint64_t>(kept_bytes / (compiler_.weights() + 1), 4, 32)) {
    compiler_.read_files();
    lanes_for({fixed_among({{"patches", patches}}), most_lanes});
}

Tensors Step::operator()(const Tensors& inputs) {
    const std::vector<Tensors> pieces = pieces_of(compiler_.stage, inputs);
    const Lanes& lanes =
        lanes_for({fixed_among(compiler_.stage.sizes(pieces.front())), std::min(pieces.size(), most_lanes)});
    kept_ = most_;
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

const Lanes& Step::lanes_for(const Layout& layout) {
    const auto found = std::ranges::find_if(compiled_, [&](const auto& entry) { return entry.first == layout; });
    if (found != compiled_.end()) {
        compiled_.splice(compiled_.begin(), compiled_, found);
    } else {
        if (compiled_.size() >= kept_) compiled_.pop_back();
        // A lone row is rare, but the first-load check runs one in every bucket.
        compiled_.emplace_front(layout, compiler_(layout, layout.lanes > 1));
    }
    return compiled_.front().second;
}

}  // namespace tsubu::core::ov
