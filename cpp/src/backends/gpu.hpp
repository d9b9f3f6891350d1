// What `tensorrt` and `cuda` share: where tensors lie on the GPU, and the sampling loop as a replayed CUDA graph.
#pragma once

#include <cuda_runtime_api.h>

#include <optional>

#include "backend.hpp"

namespace tsubu::core {

using Addresses = std::map<std::string, void*>;

// One stage at one shape.
struct Call {
    Tensors outputs;  // types and shapes, with no data
    size_t scratch;   // bytes of activations, which `enqueue` finds at the address named scratch
    std::function<void(const Addresses&)> enqueue;
    std::function<bool()> capturable = [] { return true; };
};

// A bundle's stages, loaded in an inference library.
class Library {
public:
    virtual ~Library() = default;

    // A step's call stays valid while it is held; another stage's only until the next.
    virtual Call prepare(Stage stage, const Tensors& inputs) = 0;

    // The outputs, where the library moves this stage's data on its own.
    virtual std::optional<Tensors> run_itself(Stage, const Tensors&) { return std::nullopt; }
};

struct Card {
    int index;
    std::string name;
    int capability;  // 89 for sm89
};

Card find_card(int index);

std::unique_ptr<Backend> open_gpu(const Card& card, const std::string& library, const std::string& precision,
                                  const std::function<std::unique_ptr<Library>(cudaStream_t)>& load);

}  // namespace tsubu::core
