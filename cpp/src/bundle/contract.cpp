#include "bundle/contract.hpp"

#include <algorithm>

#include "error.hpp"

namespace tsubu::core {
namespace {

// Notes the sizes of the named axes that `sizes` lacks.
bool agrees(const Port& port, const Tensor& tensor, Sizes& sizes) {
    if (tensor.dtype != port.dtype || tensor.shape.size() != port.axes.size()) return false;
    for (size_t at = 0; at < port.axes.size(); ++at) {
        const Axis& axis = port.axes[at];
        const int64_t wanted = axis.name.empty() ? axis.size : sizes.emplace(axis.name, tensor.shape[at]).first->second;
        if (tensor.shape[at] != wanted || wanted < 1) return false;
    }
    return true;
}

Tensor filled(const Tensor& form, double value) {
    const size_t count = item_count(form.shape);
    if (form.dtype == Dtype::int32) return Tensor::of(form.shape, std::vector(count, int32_t(value)));
    return Tensor::of(form.shape, std::vector(count, float(value)));
}

}  // namespace

std::optional<Tensor> Port::form(const Sizes& sizes) const {
    Tensor found{dtype, {}, nullptr};
    int64_t room = INT32_MAX;
    for (const Axis& axis : axes) {
        if (!axis.name.empty() && !sizes.contains(axis.name)) return std::nullopt;
        room /= found.shape.emplace_back(axis.name.empty() ? axis.size : sizes.at(axis.name));
    }
    if (room == 0) fail_bundle("the bundle is damaged: it declares a tensor of over 2^31 values");
    return found;
}

Sizes Stage::sizes(const Tensors& tensors) const {
    Sizes found;
    for (const auto& [input, port] : inputs) {
        if (tensors.contains(input) && !agrees(port, tensors.at(input), found)) {
            fail_bundle("the bundle is damaged: the type or shape of ", input, " doesn't fit its ", name, " stage");
        }
    }
    return found;
}

Tensors Stage::inputs_from(const Tensors& tensors) const {
    Tensors found;
    for (const auto& [input, port] : inputs) {
        if (!tensors.contains(input))
            fail_bundle("the bundle is damaged: nothing gives the ", name, " stage its ", input);
        found[input] = tensors.at(input);
    }
    sizes(found);
    return found;
}

Tensors Stage::outputs_from(const Tensors& results, const Tensors& given) const {
    Sizes known = sizes(given);
    Tensors found;
    for (const auto& [output, port] : outputs) {
        if (!results.contains(output) || !agrees(port, results.at(output), known)) {
            fail_bundle("the bundle is damaged: its ", name, " stage gave no ", output,
                        " of the declared type and shape");
        }
        found[output] = results.at(output);
    }
    return found;
}

bool Contract::needs(const std::string& stage) const { return std::ranges::count(needed_stages, stage); }

bool Contract::in_body(const std::string& stage) const { return std::ranges::count(loop.body, stage); }

bool Contract::takes(const std::string& tensor) const {
    const auto reads = [&](const std::string& stage) { return stages.at(stage).inputs.contains(tensor); };
    return std::ranges::any_of(loop.before, reads) || std::ranges::any_of(loop.body, reads);
}

void Contract::add_defaults(const std::string& stage, Tensors& tensors) const {
    const Ports& inputs = stages.at(stage).inputs;
    for (const auto& [input, port] : inputs) {
        if (!port.stand_in.empty() && tensors.contains(port.stand_in))
            tensors.emplace(input, tensors.at(port.stand_in));
    }
    const auto lacks = [&](const auto& input) { return input.second.fill && !tensors.contains(input.first); };
    if (std::ranges::none_of(inputs, lacks)) return;
    Sizes known;
    for (const Names& part : {loop.body, loop.before}) {
        for (const std::string& each : part) known.merge(stages.at(each).sizes(tensors));
    }
    for (const auto& [input, port] : inputs) {
        if (!port.fill || tensors.contains(input)) continue;
        if (const auto form = port.form(known)) tensors[input] = filled(*form, *port.fill);
    }
}

}  // namespace tsubu::core
