#include "backends/openvino/lanes.hpp"

#include "error.hpp"

namespace tsubu::core::ov {

Lanes::Lanes(const Stage& stage, const CompiledHandle* compiled, size_t count, std::shared_ptr<const void> lent)
    : stage_(stage), lent_(std::move(lent)) {
    requests_.reserve(count);
    while (requests_.size() < count) {
        RequestHandle* request = nullptr;
        api_.check(api_.compiled_model_create_infer_request(compiled, &request), running_);
        requests_.emplace_back(request, api_.infer_request_free);
    }
}

// On OpenVINO's threads: on the caller's it leaves state that hangs a forked child.
std::vector<Tensors> Lanes::infer(std::span<const Tensors> pieces) const {
    for (size_t lane = 0; lane < pieces.size(); ++lane) {
        for (const auto& [input, tensor] : pieces[lane]) write(requests_[lane].get(), input, tensor);
    }
    Status status = Status::ok;
    size_t started = 0;
    while (started < pieces.size() &&
           (status = api_.infer_request_start_async(requests_[started].get())) == Status::ok) {
        ++started;
    }
    for (size_t lane = 0; lane < started; ++lane) {  // for each, even when another has failed
        if (const Status ended = api_.infer_request_wait(requests_[lane].get()); ended != Status::ok) status = ended;
    }
    api_.check(status, running_);

    std::vector<Tensors> results(pieces.size());
    for (size_t lane = 0; lane < pieces.size(); ++lane) {
        for (const auto& [output, port] : stage_.outputs)
            results[lane][output] = read(requests_[lane].get(), output, port.dtype);
    }
    return results;
}

Held<TensorHandle> Lanes::tensor_of(RequestHandle* request, const std::string& name, Dtype dtype) const {
    TensorHandle* tensor = nullptr;
    api_.check(api_.infer_request_get_tensor(request, name.c_str(), &tensor), running_);
    Held<TensorHandle> held(tensor, api_.tensor_free);
    ElementType type;
    api_.check(api_.tensor_get_element_type(tensor, &type), running_);
    if (type != (dtype == Dtype::int32 ? ElementType::i32 : ElementType::f32)) {
        fail_bundle("the bundle is damaged: the ", name, " of its ", stage_.name, " graph is not as declared");
    }
    return held;
}

void Lanes::write(RequestHandle* request, const std::string& input, const Tensor& tensor) const {
    const auto own = tensor_of(request, input, tensor.dtype);
    Shape shape = tensor.shape;
    api_.check(api_.tensor_set_shape(own.get(), {std::ssize(shape), shape.data()}), running_);
    void* data = nullptr;
    api_.check(api_.tensor_data(own.get(), &data), running_);
    std::memcpy(data, tensor.data.get(), tensor.bytes());
}

Tensor Lanes::read(RequestHandle* request, const std::string& output, Dtype dtype) const {
    const auto own = tensor_of(request, output, dtype);
    FullShape found{};
    api_.check(api_.tensor_get_shape(own.get(), &found), running_);
    const std::unique_ptr<FullShape, Status (*)(FullShape*)> held(&found, api_.shape_free);
    void* data = nullptr;
    api_.check(api_.tensor_data(own.get(), &data), running_);
    return Tensor::copied(dtype, Shape(found.sizes, found.sizes + found.rank), data);
}

}  // namespace tsubu::core::ov
