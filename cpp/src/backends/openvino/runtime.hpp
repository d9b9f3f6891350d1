// OpenVINO's library, loaded once in a process.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "backends/openvino/c_api.hpp"

namespace tsubu::core::ov {

using Settings = std::map<std::string, std::string>;

class Runtime {
public:
#define TSUBU_DECLARE(name, type) std::add_pointer_t<type> name;
    TSUBU_OPENVINO_FUNCTIONS(TSUBU_DECLARE)
#undef TSUBU_DECLARE

    Runtime();

    // Turns a failure into ours.
    void check(Status status, std::string_view doing) const;
    std::string processor_property(const char* key) const;

    // One for each kind of settings, since the C interface takes none where it imports a graph.
    const CoreHandle* core_with(const Settings& settings) const;

    // Whether this release was seen to copy the weights as it reads a graph. Another may keep pointing to ours.
    bool copies_weights() const { return version.starts_with("2026.4.") || version.starts_with("2026.5."); }

    std::string build, version;  // the second is the first's start, such as 2026.4.0

private:
    mutable std::mutex adding_;
    mutable std::map<Settings, CoreHandle*> cores_;
};

// Refuses a process that was forked after the first call.
const Runtime& runtime();

template <class Handle>
using Held = std::unique_ptr<Handle, void (*)(Handle*)>;

}  // namespace tsubu::core::ov
