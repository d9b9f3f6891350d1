// The step on OpenVINO: cut into pieces of fixed shape, which run two at a time on half of the cores each.
//
// A fixed shape lets OpenVINO fuse the element-wise work, and cores that share no activations never wait for each
// other's caches.
#pragma once

#include <list>

#include "backends/openvino/compiler.hpp"

namespace tsubu::core::ov {

class Step {
public:
    // `patches` is that of the bucket to be ready for.
    Step(Compiler compiler, int64_t patches);

    // `in_service` is whether a user's call has these shapes, rather than a check.
    Tensors operator()(const Tensors& inputs, bool in_service);

private:
    const Lanes& lanes_for(const Layout& layout, bool keep);

    Compiler compiler_;
    std::list<std::pair<Layout, Lanes>> compiled_;  // the latest first
    const size_t most_;
    size_t kept_ = 1;  // fewer before the first call, so that a guess at its layout, or a check's, gives way
};

}  // namespace tsubu::core::ov
