// One batch of a job's images through the four stages.
#pragma once

#include "backends/backend.hpp"
#include "job.hpp"

namespace tsubu::core {

using Pixels = std::vector<uint8_t>;

// Not thread-safe; the pipeline holds the lock.
class Stages {
public:
    Stages(Bundle& bundle, Backend& backend);

    // Each image has one row, or two under guidance. This is the text of those rows, the same for every batch.
    struct Text {
        std::vector<std::vector<float>> hidden;  // [L, width] for each row that isn't the empty prompt; these lead
        int32_t rows, positive, negative;
    };

    Text encode(const Job& job);

    // The final state of images `first` to `first + count`, as patches. `after_step` may be empty, and may throw.
    Tensor sample(const Job& job, const Text& text, int32_t first, int32_t count,
                  const std::function<void()>& after_step);

    Pixels decode(const Tensor& state, tsubu_size size);

private:
    Tensors condition(const Job& job, const Text& text, int32_t count, const Tensor& times);
    Tensors start(const Job& job, int32_t first, int32_t count, float advance) const;
    Tensor checked(Stage stage, const Tensor& output, const Shape& shape) const;

    Backend& backend_;
    TableRows embeddings_;
    Tensor empty_hidden_, mean_;
    std::vector<std::pair<Tensor, Tensor>> samplers_;  // rows, starts
    std::vector<Tensors> rope_;
};

}  // namespace tsubu::core
