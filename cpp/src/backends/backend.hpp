// A back end loads a bundle's stages and runs them.
#pragma once

#include <set>

#include "backends/workspace.hpp"
#include "bundle/bundle.hpp"

namespace tsubu::core {

// Used by one thread at a time, though not always the same one. The bundle must outlive it.
class Backend {
public:
    Backend(Bundle& bundle, const Target& target, std::string library, std::string device)
        : bundle(bundle), target(target), library(std::move(library)), device(std::move(device)) {}
    virtual ~Backend() = default;

    // Takes the stage's inputs from `tensors`, and gives its declared outputs, which belong to the caller. An
    // optional stage loads on first use.
    Tensors run(const std::string& stage, const Tensors& tensors);

    // Fails if the target lacks the stage.
    void require_loaded(const std::string& stage);

    // For one run of the loop. `tensors` has every input of its body that the body doesn't make.
    virtual std::unique_ptr<Workspace> workspace(const Tensors& tensors);

    // Whether images share its calls. A processor gains little by that, and its rounding would depend on the batch.
    virtual bool batches() const { return false; }

    // All that could make the same files give other results.
    std::string fingerprint() const { return library + ", " + target.precision + ", " + device; }

    Bundle& bundle;
    const Contract& contract = bundle.manifest.contract;
    const Target& target;
    const std::string library, device;
    bool in_service = false;  // once the first-load check is over, so that its shapes are those that users want

protected:
    // With several threads, `load` runs for several stages at once.
    void load_needed_stages(int threads);

private:
    virtual void load(const Stage& stage) = 0;
    virtual Tensors execute(const Stage& stage, const Tensors& inputs) = 0;

    std::set<std::string> loaded_;
};

// The bundle's targets for one back end, best first. An opener loads the first that this machine can run.
using Targets = std::vector<const Target*>;
using Opener = std::unique_ptr<Backend>(Bundle& bundle, const Targets& built, const tsubu_options& options);
Opener open_cpu, open_cuda, open_openvino, open_tensorrt;

// The first with every needed stage at one of these precisions.
const Target& first_within(const Names& precisions, const Targets& built, const Bundle& bundle);

}  // namespace tsubu::core
