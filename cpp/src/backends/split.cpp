#include "backends/split.hpp"

#include "error.hpp"

namespace tsubu::core {
namespace {

[[noreturn]] void unsplittable(const Stage& stage) {
    fail_bundle("the bundle is damaged: its ", stage.name, " stage can't be split as it declares");
}

Tensor item_of(const Stage& stage, const Tensor& tensor, double index) {
    if (!(index >= 0 && index < double(tensor.shape[0]))) unsplittable(stage);
    return tensor.items(int64_t(index), 1);
}

// `parts` have one shape.
Tensor concatenated(const std::vector<Tensor>& parts) {
    Tensor whole = stacked(parts);
    whole.shape = parts.front().shape;
    whole.shape[0] *= std::ssize(parts);
    return whole;
}

Tensor blended(const Stage& stage, const Tensors& inputs, const Tensor& items) {
    const auto from = inputs.at(stage.blend->from).numbers(), to = inputs.at(stage.blend->to).numbers();
    const auto by = inputs.at(stage.blend->by).numbers();
    if (from.size() != by.size() || to.size() != by.size() || items.dtype != Dtype::float32) unsplittable(stage);
    std::vector<float> values;
    for (size_t image = 0; image < by.size(); ++image) {
        const auto start = item_of(stage, items, from[image]).values(), end = item_of(stage, items, to[image]).values();
        for (size_t at = 0; at < start.size(); ++at)
            values.push_back(start[at] + float(by[image]) * (end[at] - start[at]));
    }
    Shape shape = items.shape;
    shape[0] = std::ssize(by);
    return Tensor::of(std::move(shape), std::move(values));
}

}  // namespace

std::vector<Tensors> pieces_of(const Stage& stage, const Tensors& inputs) {
    if (stage.split.empty()) return {inputs};
    std::map<std::string, std::vector<double>> positions;  // on each axis, that of each item
    for (const auto& [name, port] : stage.inputs) {
        if (port.axes == std::vector{Axis{stage.split}} && !port.indexes.empty()) {
            positions[port.indexes] = inputs.at(name).numbers();
        }
    }
    std::vector<Tensors> pieces(stage.sizes(inputs).at(stage.split), inputs);
    positions[stage.split].resize(pieces.size());
    std::iota(positions[stage.split].begin(), positions[stage.split].end(), 0);
    for (size_t item = 0; item < pieces.size(); ++item) {
        for (const auto& [name, port] : stage.inputs) {
            if (!port.indexes.empty()) {
                pieces[item][name] = Tensor::list(std::vector<int32_t>{0});
            } else if (const auto axis = positions.find(port.axes[0].name); axis != positions.end()) {
                pieces[item][name] = item_of(stage, inputs.at(name), axis->second[item]);
            }
        }
    }
    return pieces;
}

Tensors joined(const Stage& stage, const Tensors& inputs, const std::vector<Tensors>& results) {
    Tensors outputs;
    for (const auto& [name, first] : results.front()) {
        std::vector<Tensor> parts;
        for (const Tensors& result : results) {
            if (parts.emplace_back(result.at(name)).shape != first.shape || first.shape.empty()) unsplittable(stage);
        }
        outputs[name] = stage.blend ? blended(stage, inputs, concatenated(parts)) : concatenated(parts);
    }
    return outputs;
}

}  // namespace tsubu::core
