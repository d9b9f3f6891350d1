// Turns a request into a checked job.
#pragma once

#include "request/edit.hpp"
#include "request/framing.hpp"
#include "text/tokenizer.hpp"

namespace tsubu::core {

struct Job {
    Prompt prompt, negative_prompt;
    Framing framing;
    size_t bucket, sampler;  // indices into the manifest's lists
    int32_t steps, count;
    double guidance, tolerance;
    uint64_t seed;                   // of the first image
    std::span<const float> latents;  // empty, or in place of the seeds' noise
    std::optional<Edit> edit;

    int32_t first_step() const { return edit ? edit->first_step(steps) : 0; }
    int32_t steps_to_run() const { return steps - first_step(); }
};

Job plan(const tsubu_request& request, const Manifest& manifest, const Tokenizer& tokenizer);

// The text that an image's PNG carries, in the form that Stable Diffusion tools read.
std::string parameters(const Job& job, int32_t image, const Manifest& manifest, const Target& target);

}  // namespace tsubu::core
