// Where the loop's tensors lie while it runs.
#pragma once

#include "tensor.hpp"

namespace tsubu::core {

// Named tensors, and a queue of work on them.
class Workspace {
public:
    using Work = std::function<void()>;
    using Watched = std::function<Tensor()>;

    virtual ~Workspace() = default;

    // How many evaluations are worth having in the queue.
    virtual int64_t depth() const = 0;

    // Takes the stage's inputs by name, and leaves its outputs under theirs.
    virtual void run(const std::string& stage) = 0;
    virtual void copy(const std::string& name, const std::string& source) = 0;
    virtual void copy_row(const std::string& name, const std::string& table, int64_t index) = 0;

    // The fastest way to queue again what `enqueue` does.
    virtual Work record(const Work& enqueue) = 0;

    // Its result waits for the work that is queued now, and gives a small tensor as that work leaves it. With an
    // empty name it only waits. No more than `depth` may be pending.
    virtual Watched watch(const std::string& name) = 0;

    virtual Tensor read(const std::string& name) = 0;
};

}  // namespace tsubu::core
