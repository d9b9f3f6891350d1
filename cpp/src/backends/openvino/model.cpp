#include "backends/openvino/model.hpp"

#include "backends/openvino/weights.hpp"

namespace tsubu::core::ov {

Model::Model(const Stage& stage, const StageContents& contents, const std::string& name) : stage_(stage) {
    const std::string graph = with_weights_in_memory(contents, name);
    ModelHandle* model = nullptr;
    api_.check(api_.core_read_model_from_memory_buffer(api_.core_with({}), graph.data(), graph.size(), nullptr, &model),
               loading_);
    handle_.reset(model);
}

void Model::fix_axes(const Sizes& sizes) {
    std::vector<const char*> names;
    std::vector<std::vector<Range>> ranges;
    for (const auto& [input, port] : stage_.inputs) {
        names.push_back(input.c_str());
        auto& shape = ranges.emplace_back(input_shape(input));
        if (shape.size() != port.axes.size()) {
            fail_bundle("the bundle is damaged: the ", input, " of its ", stage_.name, " graph is not as declared");
        }
        for (size_t at = 0; at < shape.size(); ++at) {
            if (const auto size = sizes.find(port.axes[at].name); size != sizes.end()) {
                shape[at] = {size->second, size->second};
            }
        }
    }
    std::vector<PartialShape> shapes;
    for (auto& shape : ranges) shapes.push_back({{std::ssize(shape), std::ssize(shape)}, shape.data()});
    api_.check(api_.model_reshape(handle_.get(), names.data(), shapes.data(), shapes.size()), loading_);
}

std::vector<Range> Model::input_shape(const std::string& input) const {
    PortHandle* port = nullptr;
    api_.check(api_.model_const_input_by_name(handle_.get(), input.c_str(), &port), loading_);
    const Held<PortHandle> held_port(port, api_.output_const_port_free);
    PartialShape shape{};
    api_.check(api_.port_get_partial_shape(port, &shape), loading_);
    const Held<PartialShape> held_shape(&shape, api_.partial_shape_free);
    if (shape.rank.min != shape.rank.max || shape.rank.max < 1) return {};
    return {shape.sizes, shape.sizes + shape.rank.max};
}

}  // namespace tsubu::core::ov
