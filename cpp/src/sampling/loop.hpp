// The one sampling loop. It follows the manifest, and knows no sampler and no back end.
#pragma once

#include "backends/workspace.hpp"
#include "bundle/contract.hpp"

namespace tsubu::core {

// Of one image.
struct Progress {
    int64_t steps_done, evaluations, fewest_left;
};

struct Extent {
    int64_t images, length, steps;  // the last two are the schedule's
};

// `after_evaluation` gets each image's progress, and may throw.
void follow(const Loop& loop, Workspace& workspace, Extent extent,
            const std::function<void(const std::vector<Progress>&)>& after_evaluation);

}  // namespace tsubu::core
