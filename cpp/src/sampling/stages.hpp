// One batch of a job's images through a bundle's stages.
#pragma once

#include "backends/backend.hpp"
#include "sampling/rows.hpp"

namespace tsubu::core {

using Pixels = std::vector<uint8_t>;

struct Sample {
    Tensor patches;  // [H/32 * W/32, 128]
    size_t evaluations;
};

// Not thread-safe; the pipeline holds the lock.
class Stages {
public:
    explicit Stages(Backend& backend);

    // It serves every batch of the job.
    Encoded encode(const Job& job);

    // Images `first` to `first + count`. `after_step` may be empty, and may throw.
    std::vector<Sample> sample(const Job& job, const Encoded& encoded, int32_t first, int32_t count,
                               const std::function<void()>& after_step);

    Pixels decode(const Tensor& patches, tsubu_size size);

private:
    Tensor embed(const Prompt& prompt) const;
    Tensor schedule(const Job& job) const;
    Tensor noise(const Job& job, int32_t first, int32_t count) const;
    Tensors host_tensors(const Job& job, const Encoded& encoded, int32_t first, int32_t count) const;
    void condition(Tensors& tensors, int64_t rows);
    Tensor checked(const std::string& stage, const Tensor& output, const Shape& shape) const;

    Backend& backend_;
    const Manifest& manifest_;
    TableRows embeddings_;
    Tensor empty_hidden_;
    std::vector<std::pair<Tensor, Tensor>> samplers_;  // rows, starts
    std::vector<Tensors> rope_;
};

}  // namespace tsubu::core
