#include "stages.hpp"

#include <bit>

#include "error.hpp"
#include "noise.hpp"

namespace tsubu::core {
namespace {

constexpr int64_t token_multiple = 16;  // text is padded to this, so that a back end meets few distinct shapes

// [N, L, width], or [N, L] for a width of 1, with zeros on the right.
Tensor pad(const std::vector<std::vector<float>>& sequences, int64_t width = 1, int64_t multiple = 1) {
    int64_t length = 0;
    for (const auto& sequence : sequences) length = std::max(length, std::ssize(sequence) / width);
    length = (length + multiple - 1) / multiple * multiple;
    std::vector<float> batch;
    for (const auto& sequence : sequences) {
        batch.insert(batch.end(), sequence.begin(), sequence.end());
        batch.resize(batch.size() + length * width - sequence.size());
    }
    const int64_t count = std::ssize(sequences);
    return Tensor::of(width == 1 ? Shape{count, length} : Shape{count, length, width}, std::move(batch));
}

}  // namespace

Stages::Stages(Bundle& bundle, Backend& backend) : backend_(backend) {
    const Manifest& manifest = bundle.manifest;
    embeddings_ = bundle.rows(manifest.embeddings);
    empty_hidden_ = bundle.table(manifest.empty_hidden);
    mean_ = bundle.table(manifest.boundary_mean);
    for (const Bucket& bucket : manifest.buckets)
        rope_.push_back(bundle.tables({{"cos", bucket.cos}, {"sin", bucket.sin}}));
    for (const Sampler& sampler : manifest.samplers) {
        samplers_.emplace_back(bundle.table(sampler.rows), bundle.table(sampler.starts));
        const auto starts = samplers_.back().second.values<int32_t>();
        for (int64_t steps = manifest.limits.min_steps; steps <= manifest.limits.max_steps; ++steps) {
            if (steps + 1 >= std::ssize(starts) || starts[steps] < 0 ||
                starts[steps + 1] < int64_t{2} + starts[steps] || starts[steps + 1] > sampler.rows.shape[0]) {
                fail_bundle(bundle.folder.string(), " is damaged: ", sampler.name, " has no schedule for ", steps,
                            " steps");
            }
        }
    }
}

Stages::Text Stages::encode(const Job& job) {
    // At a guidance of 1 the negative row has no weight, and at 0 the positive row has none.
    const Prompt& positive = job.guidance == 0 ? job.negative_prompt : job.prompt;
    const Prompt& negative = job.guidance == 1 ? job.prompt : job.negative_prompt;
    Text text{{}, 1, 0, 0};
    std::vector rows{&positive};
    if (positive.ids != negative.ids) {
        text = positive.empty() ? Text{{}, 2, 1, 0} : Text{{}, 2, 0, 1};
        rows.insert(rows.begin() + text.negative, &negative);
    }
    if (rows.back()->empty()) rows.pop_back();
    if (rows.empty()) return text;

    for (const Prompt* prompt : rows) {
        auto& embedded = text.hidden.emplace_back();
        for (const int32_t id : prompt->ids) {
            const Tensor row = embeddings_[id];
            for (const uint32_t bits : row.values<uint16_t>()) embedded.push_back(std::bit_cast<float>(bits << 16));
        }
    }
    const Tensor embeddings = pad(text.hidden, embeddings_.table.shape[1]);
    const Tensor hidden =
        checked(encoder, backend_.run(encoder, {{"embeddings", embeddings}})["hidden"], embeddings.shape);
    for (size_t row = 0; row < rows.size(); ++row) {
        std::copy_n(hidden[row].values().begin(), text.hidden[row].size(), text.hidden[row].begin());
    }
    return text;
}

Tensor Stages::sample(const Job& job, const Text& text, int32_t first, int32_t count,
                      const std::function<void()>& after_step) {
    // A row is a time, then the step's six coefficients. At time 0 the network has no weight in the velocity,
    // so the first row needs no evaluation.
    const auto& [rows, starts] = samplers_[job.sampler];
    const int64_t begin = starts.values<int32_t>()[job.steps], end = starts.values<int32_t>()[job.steps + 1];
    const int64_t evaluations = end - begin - 1;
    std::vector<float> times, coefficients;
    for (int64_t index = begin + 1; index < end; ++index) {
        const auto row = rows[index].values();
        times.push_back(row[0]);
        coefficients.insert(coefficients.end(), row.begin() + 1, row.end());
    }

    Tensors inputs = condition(job, text, count, Tensor::of({evaluations}, std::move(times)));
    inputs.merge(Tensors(rope_[job.bucket]));
    inputs.merge(start(job, first, count, rows[begin].values()[5]));
    Schedule schedule{checked(conditioner, inputs["timeline"], {evaluations, -1}),
                      Tensor::of({evaluations, 6}, std::move(coefficients)), nullptr};
    inputs.erase("timeline");
    if (after_step) {
        schedule.after = [&, reported = int64_t{0}](int64_t index) mutable {
            for (; reported < (index + 1) * job.steps / evaluations; ++reported) after_step();
        };
    }
    return checked(step, backend_.sample(inputs, schedule), inputs["state"].shape);
}

Tensors Stages::condition(const Job& job, const Text& text, int32_t count, const Tensor& times) {
    const int64_t width = embeddings_.table.shape[1], rows = text.rows * count;
    std::vector<std::vector<float>> hidden, valid;
    for (const auto& sequence : text.hidden) hidden.insert(hidden.end(), count, sequence);
    // A tensor can't be empty in every library.
    if (hidden.empty()) hidden.emplace_back(empty_hidden_.values().begin(), empty_hidden_.values().end());
    for (const auto& sequence : hidden) valid.emplace_back(sequence.size() / width, 1.0f);
    Tensors outputs = backend_.run(conditioner, {{"hidden", pad(hidden, width, token_multiple)},
                                                 {"valid", pad(valid, 1, token_multiple)},
                                                 {"micro", pad(std::vector(rows, job.framing.features()))},
                                                 {"times", times}});
    for (const auto& [name, output] : outputs) {
        if (output.dtype == Dtype::float32) checked(conditioner, output, output.shape);
    }

    const auto indices = [&](int64_t length, int32_t offset) {
        std::vector<int32_t> values(length);
        for (int32_t at = 0; at < length; ++at) values[at] = offset + at % count;
        return Tensor::of({length}, std::move(values));
    };
    outputs["row_image"] = indices(rows, 0);
    outputs["positive"] = indices(count, text.positive * count);
    outputs["negative"] = indices(count, text.negative * count);
    outputs["guidance"] = Tensor::of({count}, std::vector(count, float(job.guidance)));
    return outputs;
}

// The state and velocity after the first row, as patches [count, H/32 * W/32, 4 * channels].
Tensors Stages::start(const Job& job, int32_t first, int32_t count, float advance) const {
    const auto mean = mean_.values();
    const int64_t channels = std::ssize(mean), down = job.framing.size.height / patch,
                  across = job.framing.size.width / patch;
    std::vector<float> noise(channels * 2 * down * 2 * across), state, velocity;
    for (int32_t image = first; image < first + count; ++image) {
        if (job.latents.empty()) fill_noise(job.seed + image, noise);
        const float* latent = job.latents.empty() ? noise.data() : &job.latents[image * noise.size()];
        for (int64_t cell = 0; cell < down * across; ++cell) {
            for (int64_t at = 0; at < 4 * channels; ++at) {
                const int64_t channel = at / 4, y = cell / across * 2 + at / 2 % 2, x = cell % across * 2 + at % 2;
                const float value = latent[(channel * 2 * down + y) * 2 * across + x];
                velocity.push_back(mean[channel] - value);
                state.push_back(value + advance * velocity.back());
            }
        }
    }
    const Shape shape{count, down * across, 4 * channels};
    return {{"state", Tensor::of(shape, std::move(state))}, {"previous", Tensor::of(shape, std::move(velocity))}};
}

// One image at a time: a batch would cost memory and gain no speed.
Pixels Stages::decode(const Tensor& state, tsubu_size size) {
    const Tensor patches{state.dtype, {1, size.height / patch, size.width / patch, state.shape[1]}, state.data};
    const Tensor colours =
        checked(decoder, backend_.run(decoder, {{"patches", patches}})["pixels"], {1, size.height, size.width, 3});
    Pixels pixels(colours.values().size());
    std::ranges::transform(colours.values(), pixels.begin(),
                           [](float value) { return uint8_t(std::lrint(std::clamp(value, 0.0f, 1.0f) * 255)); });
    return pixels;
}

Tensor Stages::checked(Stage stage, const Tensor& output, const Shape& shape) const {
    if (!output.data || output.dtype != Dtype::float32 || !fits(output.shape, shape)) {
        fail_bundle("the bundle is damaged: its ", stage_names[stage],
                    " stage gave a result of the wrong type or shape");
    }
    if (!std::ranges::all_of(output.values(), [](float value) { return std::isfinite(value); })) {
        fail(TSUBU_ERROR_NUMERICAL, "the ", stage_names[stage], " stage gave NaN or infinity on ", backend_.name, ' ',
             backend_.precision, "; ",
             backend_.precision == "fp16"
                 ? "repeat the command that built the bundle with `--precision bf16`, which has FP32's range"
                 : "check the bundle with `tsubu-export verify`");
    }
    return output;
}

}  // namespace tsubu::core
