#include "pipeline.hpp"

#include "error.hpp"

using namespace tsubu::core;

tsubu_pipeline::tsubu_pipeline(Bundle& bundle, const tsubu_options& options)
    : manifest(bundle.manifest),
      tokenizer(bundle),
      backend_(choose_backend(bundle, tokenizer, options, skipped_)),
      stages_(bundle, *backend_),
      fingerprint_(backend_->fingerprint()) {
    for (const Bucket& bucket : manifest.buckets) sizes_.push_back(bucket.size);
    for (const Sampler& sampler : manifest.samplers) samplers_.push_back(sampler.name.c_str());
    info = {.struct_size = sizeof info,
            .model = manifest.model_name.c_str(),
            .backend = backend_->name.c_str(),
            .precision = backend_->precision.c_str(),
            .device = backend_->device.c_str(),
            .fingerprint = fingerprint_.c_str(),
            .skipped = skipped_.c_str(),
            .sizes = sizes_.data(),
            .size_count = sizes_.size(),
            .samplers = samplers_.data(),
            .sampler_count = samplers_.size(),
            .max_batch = int32_t(manifest.limits.max_batch),
            .latent_channels = int32_t(manifest.boundary_mean.shape[0])};
}

void tsubu_pipeline::refuse_own_callback() const {
    if (holder_ == std::this_thread::get_id()) {
        fail(TSUBU_ERROR_REQUEST, "a callback can't call or close its own pipeline; return false from it to cancel");
    }
}

std::unique_ptr<tsubu_result> tsubu_pipeline::generate(const tsubu_request& request) {
    if (inherited()) fail(TSUBU_ERROR_BACKEND, "this pipeline was opened before the process forked", after_fork);
    refuse_own_callback();
    const Job job = plan(request, manifest, tokenizer);
    const int32_t batch = info.max_batch, total = (job.count + batch - 1) / batch * job.steps;
    const size_t dropped = std::max(job.prompt.dropped, job.negative_prompt.dropped);
    std::function<void()> after_step;
    if (request.progress) {
        after_step = [&, done = 0]() mutable {
            if (!request.progress(request.user, ++done, total))
                fail(TSUBU_CANCELLED, "the callback cancelled the call");
        };
    }

    auto result = std::make_unique<tsubu_result>();
    std::optional<Stages::Text> text;
    for (int32_t first = 0; first < job.count; first += batch) {
        const std::lock_guard lock(turn_);
        struct Holding {
            std::atomic<std::thread::id>& holder;
            ~Holding() { holder = std::thread::id(); }
        } holding{holder_};
        holder_ = std::this_thread::get_id();

        if (!text) text = stages_.encode(job);
        const Tensor states = stages_.sample(job, *text, first, std::min(batch, job.count - first), after_step);
        for (int32_t index = first; index < first + states.shape[0]; ++index) {
            auto& picture = result->pictures.emplace_back();
            picture.pixels = stages_.decode(states[index - first], job.framing.size);
            picture.parameters = parameters(job, index, manifest);
            picture.image = {sizeof picture.image, job.framing.size, picture.pixels.data(),
                             job.seed + index,     dropped,          picture.parameters.c_str()};
        }
    }
    return result;
}
