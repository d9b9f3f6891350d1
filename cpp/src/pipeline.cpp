#include "pipeline.hpp"

#include "error.hpp"
#include "sampling/probes.hpp"
#include "sampling/selection.hpp"

using namespace tsubu::core;

tsubu_pipeline::tsubu_pipeline(const char* folder, const tsubu_options& options)
    : bundle(folder),
      tokenizer(bundle),
      backend_(choose_backend(bundle, tokenizer, options, skipped_)),
      stages_(*backend_),
      fingerprint_(backend_->fingerprint()) {
    bundle.close_files();
    for (const Bucket& bucket : manifest.buckets) sizes_.push_back(bucket.size);
    for (const Sampler& sampler : manifest.samplers) samplers_.push_back(sampler.name.c_str());
    info = {.struct_size = sizeof info,
            .model = manifest.model_name.c_str(),
            .backend = backend_->target.backend.c_str(),
            .precision = backend_->target.precision.c_str(),
            .device = backend_->device.c_str(),
            .fingerprint = fingerprint_.c_str(),
            .skipped = skipped_.c_str(),
            .sizes = sizes_.data(),
            .size_count = sizes_.size(),
            .samplers = samplers_.data(),
            .sampler_count = samplers_.size(),
            .max_batch = int32_t(manifest.limits.max_batch),
            .latent_channels = int32_t(manifest.boundary_mean.shape[0]),
            .tolerance = manifest.tolerance,
            .can_edit = manifest.contract.can_edit(),
            .has_previews = manifest.has_previews()};
}

void tsubu_pipeline::refuse_own_callback() const {
    if (holder_ == std::this_thread::get_id()) {
        fail(TSUBU_ERROR_REQUEST, "a callback can't call or close its own pipeline; return false from it to cancel");
    }
}

void tsubu_pipeline::prepare_to_edit() {
    if (ready_to_edit_) return;
    check_optional_once(*backend_, "vae_encoder");
    bundle.close_files();
    ready_to_edit_ = true;
}

tsubu_pixels tsubu_pipeline::preview(size_t image) {
    if (holder_ != std::this_thread::get_id()) {
        fail(TSUBU_ERROR_REQUEST, "there is no picture to preview; ask inside this pipeline's progress callback");
    }
    if (!info.has_previews) fail(TSUBU_ERROR_REQUEST, "this bundle has no previews; build it again with this tsubu");
    if (!previews_.contains(image)) previews_.emplace(image, (*previewer_)(image));
    return previews_.at(image) ? previews_.at(image)->view() : tsubu_pixels{};
}

std::unique_ptr<tsubu_result> tsubu_pipeline::generate(const tsubu_request& request) {
    if (inherited()) fail(TSUBU_ERROR_BACKEND, "this pipeline was opened before the process forked", after_fork);
    refuse_own_callback();
    const Job job = plan(request, manifest, tokenizer);
    const int32_t batch = info.max_batch, total = (job.count + batch - 1) / batch * job.steps_to_run();
    const size_t dropped = std::max(job.prompt.dropped, job.negative_prompt.dropped);
    AfterStep after_step;
    if (request.progress) {
        after_step = [&, done = 0](const Previewer& previewer) mutable {
            previewer_ = &previewer;
            previews_.clear();
            if (!request.progress(request.user, ++done, total))
                fail(TSUBU_CANCELLED, "the callback cancelled the call");
        };
    }

    auto result = std::make_unique<tsubu_result>();
    std::optional<Sources> sources;
    for (int32_t first = 0; first < job.count; first += batch) {
        const std::lock_guard lock(turn_);
        struct Holding {
            std::atomic<std::thread::id>& holder;
            ~Holding() { holder = std::thread::id(); }
        } holding{holder_};
        holder_ = std::this_thread::get_id();

        if (job.edit) prepare_to_edit();
        if (!sources) sources = stages_.encode(job);
        for (const Sample& sample :
             stages_.sample(job, *sources, first, std::min(batch, job.count - first), after_step)) {
            const auto index = int32_t(result->pictures.size());
            auto& picture = result->pictures.emplace_back();
            picture.pixels = stages_.decode(job, sample.patches).levels;
            picture.parameters = parameters(job, index, manifest, backend_->target);
            picture.image = {.struct_size = sizeof picture.image,
                             .size = job.framing.size,
                             .pixels = picture.pixels.data(),
                             .seed = job.seed + index,
                             .dropped_tokens = dropped,
                             .parameters = picture.parameters.c_str(),
                             .evaluations = sample.evaluations};
        }
    }
    return result;
}
