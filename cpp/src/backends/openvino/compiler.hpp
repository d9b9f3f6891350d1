// Compiles one stage's graphs, and keeps the large ones for later processes.
#pragma once

#include "backends/openvino/lanes.hpp"
#include "backends/openvino/model.hpp"
#include "cache.hpp"

namespace tsubu::core::ov {

struct Layout {
    Sizes sizes;  // of the axes to fix
    size_t lanes = 1;

    bool operator==(const Layout&) const = default;
};

// Once it has given a layout, it can give that again without the bundle's files.
class Compiler {
public:
    // `threads` is the most that the stage's runs may use.
    Compiler(const Bundle& bundle, const Stage& stage, const Names& files, int threads);

    // After this, it can give any layout without them.
    void read_files();

    // `keep` is whether a later process is likely to want it.
    Lanes operator()(const Layout& layout, bool keep = true);

    // For a stage that will need no other layout. Where the cache can take it, its first copy of the weights is freed.
    Lanes only(const Layout& layout);

    // OpenVINO works on repacked weights, so those of a mapped graph need not stay in memory after a run.
    void release_pages() const;

    // The size of the stage's files.
    uint64_t weights() const;

    const Stage& stage;
    const int threads;

private:
    std::optional<Lanes> recall(const Layout& layout);
    Lanes compile(const Layout& layout, bool keep);
    std::string key(const Layout& layout) const;

    const Runtime& api_ = runtime();
    const Bundle& bundle_;
    const Names& files_;
    std::shared_ptr<const StageContents> contents_;          // until the model has copied them
    std::optional<Model> model_;                             // only once the cache has lacked a layout
    std::optional<std::pair<Layout, cache::Entry>> latest_;  // the last that came from the cache
};

}  // namespace tsubu::core::ov
