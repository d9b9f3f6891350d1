// Lets OpenVINO read a graph's weights from memory. From a file it would take bytes that nobody has checked, and it
// refuses a file behind a link, which is how a hub cache has them.
#pragma once

#include "bundle/bundle.hpp"

namespace tsubu::core::ov {

// The ONNX graph, with each reference to a file replaced by an address in `contents`. `name` is for errors.
std::string with_weights_in_memory(const StageContents& contents, const std::string& name);

}  // namespace tsubu::core::ov
