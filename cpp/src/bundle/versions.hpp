// Brings the manifest of an earlier or a later tsubu to what this one knows.
#pragma once

#include "bundle/json.hpp"
#include "bundle/manifest.hpp"

namespace tsubu::core {

// Refuses a newer format, and a bundle that requires a feature.
int64_t known_format(const Json& root, const std::filesystem::path& folder);

// Format 1 had one contract, which it didn't write down.
Contract format_1_contract();

// Whether only a later tsubu can run the target.
bool is_later_target(const Json& target, const Contract& contract);

// Whether only a later tsubu can run this entry of a target's `stages`.
bool is_later_stage(const Json& entry);

// Whether only a later tsubu can run this probe or call.
bool is_later_check(const Json& check);

}  // namespace tsubu::core
