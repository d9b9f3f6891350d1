// One stage's graph, as OpenVINO has read it.
#pragma once

#include "backends/openvino/runtime.hpp"
#include "bundle/bundle.hpp"

namespace tsubu::core::ov {

class Model {
public:
    // `name` is that of its file.
    Model(const Stage& stage, const StageContents& contents, const std::string& name);

    // For what is compiled afterwards.
    void fix_axes(const Sizes& sizes);

    const ModelHandle* handle() const { return handle_.get(); }

private:
    std::vector<Range> input_shape(const std::string& input) const;

    const Runtime& api_ = runtime();
    const Stage& stage_;
    const std::string loading_ = "load the " + stage_.name;
    Held<ModelHandle> handle_{nullptr, api_.model_free};
};

}  // namespace tsubu::core::ov
