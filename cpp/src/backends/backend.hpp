// A back end loads a bundle's four stages and runs them.
#pragma once

#include "bundle.hpp"
#include "tokenizer.hpp"

namespace tsubu::core {

// The step's inputs that change from one evaluation to the next, a row for each.
struct Schedule {
    Tensor timeline, coefficients;
    std::function<void(int64_t)> after;  // empty, or takes the index of each finished evaluation; it may throw

    int64_t evaluations() const { return timeline.shape[0]; }
};

// Used by one thread at a time, though not always the same one.
class Backend {
public:
    virtual ~Backend() = default;

    // The results belong to the caller.
    virtual Tensors run(Stage stage, const Tensors& inputs) = 0;

    // Runs the step through the schedule, and gives the final state. `inputs` holds the step's other inputs.
    virtual Tensor sample(Tensors inputs, const Schedule& schedule) = 0;

    // All that could make the same files give other results.
    std::string fingerprint() const { return library + ", " + precision + ", " + device; }

    std::string name, precision, library, device;
};

// `built` has the bundle's targets for that back end, best first. It loads one, and takes its precision.
using Opener = std::unique_ptr<Backend>(Bundle& bundle, std::span<const Target> built, const tsubu_options& options);
Opener open_cpu, open_cuda, open_tensorrt;

// A back end that is named runs or fails. "auto" takes the fastest that works, and says in `skipped` why no faster.
std::unique_ptr<Backend> choose_backend(Bundle& bundle, const Tokenizer& tokenizer, const tsubu_options& options,
                                        std::string& skipped);

// Checks a back end against the PyTorch results in its bundle, unless it has passed in the same setting before.
void check_once(Bundle& bundle, const Tokenizer& tokenizer, const Target& target, Backend& backend);

}  // namespace tsubu::core
