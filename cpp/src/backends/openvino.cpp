// OpenVINO on the processor: the fast CPU path, in BF16 where the processor has it.
#include <mutex>

#include "backends/backend.hpp"
#include "backends/openvino/step.hpp"
#include "cores.hpp"
#include "request/edit.hpp"

namespace tsubu::core {
namespace {

// A stage that is compiled once, for every shape, and again after a run that failed.
class Whole {
public:
    Whole(ov::Compiler compiler, Sizes fixed)
        : compiler_(std::move(compiler)), layout_{std::move(fixed)}, lanes_(compiler_.only(layout_)) {}

    Tensors operator()(const Tensors& inputs) {
        if (!lanes_) lanes_.emplace(compiler_(layout_));
        try {
            Tensors outputs = lanes_->infer({&inputs, 1}).front();
            compiler_.release_pages();
            return outputs;
        } catch (...) {
            lanes_.reset();
            throw;
        }
    }

private:
    ov::Compiler compiler_;
    const ov::Layout layout_;
    std::optional<ov::Lanes> lanes_;
};

// Of the bucket nearest to that size, or of the first.
int64_t expected_patches(const Manifest& manifest, tsubu_size size) {
    size = size.width > 0 && size.height > 0 ? nearest_bucket(size, manifest) : manifest.buckets.front().size;
    return int64_t{size.width / patch} * (size.height / patch);
}

class OpenVino final : public Backend {
public:
    OpenVino(Bundle& bundle, const Target& target, const tsubu_options& options)
        : Backend(bundle, target, "OpenVINO " + ov::runtime().version,
                  ov::runtime().processor_property("FULL_DEVICE_NAME")),
          patches_(expected_patches(bundle.manifest, options.expected_size)),
          threads_(thread_limit(options.threads)) {
        load_needed_stages(threads_);
    }

private:
    using Compiled = std::function<Tensors(const Tensors&)>;

    void load(const Stage& stage) override {
        Compiled loaded = compile(stage);
        const std::lock_guard lock(adding_);
        stages_[stage.name] = std::move(loaded);
    }

    Tensors execute(const Stage& stage, const Tensors& inputs) override { return stages_.at(stage.name)(inputs); }

    Compiled compile(const Stage& stage) const {
        // The loop's other stages are too short to share out, and their idle threads would spin beside the step's.
        const int threads = stage.name != "step" && contract.in_body(stage.name) ? 1 : threads_;
        ov::Compiler compiler(bundle, stage, target.stages.at(stage.name).files, threads);
        if (stage.name == "step") {
            const auto step = std::make_shared<ov::Step>(std::move(compiler), patches_);  // a function must be copyable
            return [this, step](const Tensors& inputs) { return (*step)(inputs, in_service); };
        }
        // The decoder gets one image at a time, and needs half the memory when it knows that.
        const Sizes fixed = stage.name == "decoder" ? Sizes{{"images", 1}} : Sizes{};
        const auto whole = std::make_shared<Whole>(std::move(compiler), fixed);
        return [whole](const Tensors& inputs) { return (*whole)(inputs); };
    }

    const int64_t patches_;
    const int threads_;
    std::mutex adding_;
    std::map<std::string, Compiled> stages_;
};

}  // namespace

std::unique_ptr<Backend> open_openvino(Bundle& bundle, const Targets& built, const tsubu_options& options) {
    const bool has_bf16 =
        ov::runtime().processor_property("OPTIMIZATION_CAPABILITIES").find("BF16") != std::string::npos;
    const Target& target = first_within(has_bf16 ? Names{"bf16", "fp32"} : Names{"fp32"}, built, bundle);
    return std::make_unique<OpenVino>(bundle, target, options);
}

}  // namespace tsubu::core
