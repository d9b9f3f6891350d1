// What `tensorrt` and `cuda` share: where tensors lie on the GPU, and the loop's body as a replayed CUDA graph.
#pragma once

#include <optional>

#include "backends/backend.hpp"
#include "backends/device.hpp"

namespace tsubu::core {

using Addresses = std::map<std::string, void*>;

// One stage at one shape.
struct Launch {
    Tensors outputs;  // types and shapes, with no data
    size_t scratch;   // bytes of activations, which `enqueue` finds at the address named scratch
    std::function<void(const Addresses&)> enqueue;
    std::function<bool()> capturable = [] { return true; };
};

// A bundle's stages, in an inference library.
class Library {
public:
    virtual ~Library() = default;

    virtual void load(const Stage& stage) = 0;

    // For a stage of the loop's body, it stays valid while it is held; for another, only until the next.
    virtual Launch prepare(const Stage& stage, const Tensors& inputs) = 0;

    // The outputs, where the library moves this stage's data on its own.
    virtual std::optional<Tensors> run_itself(const Stage&, const Tensors&) { return std::nullopt; }
};

using StartLibrary = std::function<std::unique_ptr<Library>(cudaStream_t)>;

std::unique_ptr<Backend> open_gpu(Bundle& bundle, const Target& target, const std::string& library, const Card& card,
                                  const StartLibrary& start);

}  // namespace tsubu::core
