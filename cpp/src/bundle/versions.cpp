#include "bundle/versions.hpp"

#include <algorithm>

#include "format1.hpp"
#include "text/unicode.hpp"

namespace tsubu::core {
namespace {

constexpr int64_t newest_format = 2;

// Nothing has been added to format 2, so this tsubu lacks whatever is listed.
std::optional<Json> lacking_feature(const Json& entry) {
    if (!entry.has("requires") || !entry["requires"].is_list()) return std::nullopt;
    const auto features = entry["requires"].items(true);
    return features.empty() ? std::nullopt : std::optional(features.front());
}

// A value that is no text at all is damage, which the reader names.
bool is_new(const Json& entry, std::string_view key, std::span<const char* const> known) {
    return entry.has(key) && entry[key].is_text() && !std::ranges::count(known, entry[key].text());
}

}  // namespace

int64_t known_format(const Json& root, const std::filesystem::path& folder) {
    const int64_t format = root["format"].integer(1, INT64_MAX);
    if (format > newest_format) {
        fail(TSUBU_ERROR_NEWER_FORMAT, folder.string(), " has bundle format ", format, ", newer than this tsubu's ",
             newest_format, "; upgrade tsubu");
    }
    if (const auto feature = lacking_feature(root)) {
        fail(TSUBU_ERROR_NEWER_FORMAT, folder.string(), " requires '",
             printable(feature->is_text() ? feature->text() : root.spelling("requires"), 80),
             "', which this tsubu lacks; upgrade tsubu");
    }
    return format;
}

Contract format_1_contract() {
    simdjson::dom::parser parser;
    return read_contract(Json::parse(parser, format_1_json, "format1.json"));
}

bool is_later_target(const Json& target, const Contract& contract) {
    if (is_new(target, "backend", backend_names) || is_new(target, "precision", precision_names)) return true;
    return lacking_feature(target) || std::ranges::any_of(target["stages"].members(), [&](const auto& stage) {
               return contract.needs(stage.first) && is_later_stage(stage.second);
           });
}

bool is_later_stage(const Json& entry) { return is_new(entry, "precision", precision_names); }

bool is_later_check(const Json& check) {
    for (const char* side : {"inputs", "outputs"}) {
        if (!check.has(side)) continue;
        for (const auto& [name, table] : check[side].members()) {
            if (is_new(table, "dtype", dtype_names)) return true;
        }
    }
    return lacking_feature(check).has_value();
}

}  // namespace tsubu::core
