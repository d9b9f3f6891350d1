#include "sampling/loop.hpp"

#include <algorithm>
#include <deque>

#include "error.hpp"

namespace tsubu::core {
namespace {

std::vector<Progress> read_progress(const Tensor& report, Extent extent) {
    if (report.shape != Shape{extent.images, 3}) {
        fail_bundle("the bundle is damaged: its loop's progress must have three values for each image");
    }
    const std::vector<double> values = report.numbers();
    // NaN counts as 0, which ends the loop. The check of the result then names the stage.
    const auto count = [&](size_t at) { return values[at] > 0 ? int64_t(std::min(values[at], double(INT32_MAX))) : 0; };
    std::vector<Progress> progress;
    for (size_t at = 0; at < values.size(); at += 3) progress.push_back({count(at), count(at + 1), count(at + 2)});
    return progress;
}

}  // namespace

// The graphs decide what each image does next. The host queues only evaluations that are sure to be needed, so a GPU
// neither waits for it nor works in vain.
void follow(const Loop& loop, Workspace& workspace, Extent extent,
            const std::function<void(const std::vector<Progress>&)>& after_evaluation) {
    const Workspace::Work evaluate = workspace.record([&] {
        for (const std::string& stage : loop.body) workspace.run(stage);
        for (const auto& [name, output] : loop.carried) workspace.copy(name, output);
    });
    int64_t finished = 0;
    const auto progress_from = [&](const Tensor& report) {
        if (!loop.progress.empty()) return read_progress(report, extent);
        return std::vector(extent.images,
                           Progress{finished * extent.steps / extent.length, finished, extent.length - finished});
    };

    std::vector<Progress> progress = progress_from(workspace.watch(loop.progress)());
    const auto left = [&] {
        return std::min(std::ranges::max(progress, {}, &Progress::fewest_left).fewest_left, extent.length - finished);
    };
    std::deque<Workspace::Watched> queued;
    while (left() > 0) {
        while (std::ssize(queued) < std::min(left(), workspace.depth())) {
            for (const auto& [name, table] : loop.scanned)
                workspace.copy_row(name, table, finished + std::ssize(queued));
            evaluate();
            queued.push_back(workspace.watch(loop.progress));
        }
        ++finished;
        progress = progress_from(queued.front()());
        queued.pop_front();
        after_evaluation(progress);
    }
}

}  // namespace tsubu::core
