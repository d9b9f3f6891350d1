// Lays images out as the rows that the conditioner and the step work on.
#pragma once

#include "request/job.hpp"

namespace tsubu::core {

// Token ids to the encoder's output [L, width].
using Encoded = std::map<std::vector<int32_t>, Tensor>;

// Those of an image's rows: one, or two under guidance. The empty prompt comes last.
std::vector<const Prompt*> row_prompts(const Job& job);

// `hidden`, `valid`, `micro`, and the tensors that tie rows to images, for that many of the job's images.
Tensors row_tensors(const Job& job, int32_t images, const Encoded& encoded);

// Stacks them, with zeros on the right.
Tensor pad(const std::vector<Tensor>& sequences);

}  // namespace tsubu::core
