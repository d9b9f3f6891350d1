#include "sampling/rows.hpp"

namespace tsubu::core {
namespace {

constexpr int64_t token_multiple = 16;  // text is padded to this, so that a back end meets few distinct shapes

// At a guidance of 1 the negative row has no weight, and at 0 the positive row has none.
const Prompt& positive(const Job& job) { return job.guidance == 0 ? job.negative_prompt : job.prompt; }
const Prompt& negative(const Job& job) { return job.guidance == 1 ? job.prompt : job.negative_prompt; }

}  // namespace

std::vector<const Prompt*> row_prompts(const Job& job) {
    if (positive(job).text == negative(job).text) return {&positive(job)};
    if (positive(job).empty() && !negative(job).empty()) return {&negative(job), &positive(job)};
    return {&positive(job), &negative(job)};
}

Tensors row_tensors(const Job& job, int32_t images, const Encoded& encoded) {
    const std::vector<float> features = job.framing.features();
    std::vector<Tensor> hidden, valid;
    std::vector<float> micro;
    std::vector<int32_t> row_image, positives, negatives;
    for (const Prompt* prompt : row_prompts(job)) {
        for (int32_t image = 0; image < images; ++image) {
            const auto row = int32_t(row_image.size());
            if (prompt->text == positive(job).text) positives.push_back(row);
            if (prompt->text == negative(job).text) negatives.push_back(row);
            row_image.push_back(image);
            micro.insert(micro.end(), features.begin(), features.end());
            if (prompt->empty() && row > 0) continue;  // the first stays: a tensor can't be empty in every library
            hidden.push_back(encoded.at(prompt->ids));
            valid.push_back(Tensor::list(std::vector(prompt->ids.size(), 1.0f)));
        }
    }
    return {{"hidden", pad(hidden)},
            {"valid", pad(valid)},
            {"micro", Tensor::of({std::ssize(row_image), std::ssize(features)}, std::move(micro))},
            {"row_image", Tensor::list(row_image)},
            {"positive", Tensor::list(positives)},
            {"negative", Tensor::list(negatives)},
            {"guidance", Tensor::list(std::vector(images, float(job.guidance)))}};
}

Tensor pad(const std::vector<Tensor>& sequences) {
    Shape shape = sequences.front().shape;
    for (const Tensor& sequence : sequences) shape[0] = std::max(shape[0], sequence.shape[0]);
    shape[0] = (shape[0] + token_multiple - 1) / token_multiple * token_multiple;
    const size_t stride = item_count(shape);
    std::vector<float> batch(sequences.size() * stride);
    for (size_t row = 0; row < sequences.size(); ++row)
        std::ranges::copy(sequences[row].values(), &batch[row * stride]);
    shape.insert(shape.begin(), std::ssize(sequences));
    return Tensor::of(std::move(shape), std::move(batch));
}

}  // namespace tsubu::core
