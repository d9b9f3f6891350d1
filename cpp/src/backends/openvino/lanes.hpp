// A compiled graph, with a request for each lane. The lanes divide the cores between them.
#pragma once

#include "backends/openvino/runtime.hpp"
#include "bundle/contract.hpp"

namespace tsubu::core::ov {

class Lanes {
public:
    // `lent` holds memory that the graph may point to.
    Lanes(const Stage& stage, const CompiledHandle* compiled, size_t count, std::shared_ptr<const void> lent);

    size_t size() const { return requests_.size(); }

    // Runs one piece on each lane, side by side.
    //
    // A run that fails midway leaves its shapes in the compiled graph. Later runs then fail, give wrong values or
    // corrupt the heap, also on a new request. Only a new graph is sound.
    std::vector<Tensors> infer(std::span<const Tensors> pieces) const;

private:
    Held<TensorHandle> tensor_of(RequestHandle* request, const std::string& name, Dtype dtype) const;
    void write(RequestHandle* request, const std::string& input, const Tensor& tensor) const;
    Tensor read(RequestHandle* request, const std::string& output, Dtype dtype) const;

    const Runtime& api_ = runtime();
    const Stage& stage_;
    const std::string running_ = "run the " + stage_.name;
    std::shared_ptr<const void> lent_;
    std::vector<Held<RequestHandle>> requests_;  // each keeps the graph alive
};

}  // namespace tsubu::core::ov
