// A bundle's JSON files. A value knows its place, so a wrong one is refused by name.
#pragma once

#include <simdjson.h>

#include <filesystem>

#include "error.hpp"

namespace tsubu::core {

class Json {
public:
    // The values live as long as `parser`.
    static Json parse(simdjson::dom::parser& parser, const std::string& text, const std::filesystem::path& file) {
        simdjson::dom::element root;
        if (const auto error = parser.parse(text).get(root)) {
            if (error == simdjson::MEMALLOC) throw std::bad_alloc();
            fail_bundle(file.string(), " is damaged (", simdjson::error_message(error), ")");
        }
        return {root, file.string(), ""};
    }

    [[noreturn]] void damaged(std::string_view problem) const {
        fail_bundle(file_, " is damaged at ", place_.empty() ? "its top" : place_, ": ", problem);
    }

    template <class T>
    T as(const char* kind) const {
        T value{};
        if (element_.get(value)) damaged(concat("it must be ", kind));
        return value;
    }

    simdjson::dom::object object() const { return as<simdjson::dom::object>("an object"); }
    simdjson::dom::array array() const { return as<simdjson::dom::array>("a list"); }
    std::string text() const { return std::string(as<std::string_view>("text")); }
    double number() const { return as<double>("a number"); }

    bool is_text() const { return element_.is_string(); }
    bool is_list() const { return element_.is_array(); }

    // Whether it has the key, with a value other than `null`.
    bool has(std::string_view key) const {
        simdjson::dom::element value;
        return !element_[key].get(value) && !value.is_null();
    }

    int64_t integer(int64_t low, int64_t high = INT32_MAX) const {
        const auto value = as<int64_t>("a whole number");
        if (value < low || value > high) damaged(concat("it must be from ", low, " to ", high));
        return value;
    }

    // A key as compact JSON, such as `"BPE"` or `false`. One that is absent reads as `null`.
    std::string spelling(std::string_view key) const {
        simdjson::dom::element value;
        return element_[key].get(value) ? "null" : simdjson::minify(value);
    }

    Json operator[](std::string_view key) const {
        simdjson::dom::element value;
        if (object()[key].get(value)) damaged(concat("it lacks ", key));
        return child(value, key);
    }

    std::vector<Json> items(bool may_be_empty = false) const {
        std::vector<Json> found;
        for (const auto value : array()) found.push_back(child(value, std::to_string(found.size())));
        if (found.empty() && !may_be_empty) damaged("it must not be empty");
        return found;
    }

    std::vector<std::string> texts(bool may_be_empty = false) const {
        std::vector<std::string> found;
        for (const Json& item : items(may_be_empty)) found.push_back(item.text());
        return found;
    }

    std::vector<std::pair<std::string, Json>> members() const {
        std::vector<std::pair<std::string, Json>> found;
        for (const auto [key, value] : object()) found.emplace_back(key, child(value, key));
        return found;
    }

private:
    Json(simdjson::dom::element element, std::string file, std::string place)
        : element_(element), file_(std::move(file)), place_(std::move(place)) {}

    Json child(simdjson::dom::element value, std::string_view key) const {
        return {value, file_, (place_.empty() ? "" : place_ + ".").append(key)};
    }

    simdjson::dom::element element_;
    std::string file_, place_;
};

}  // namespace tsubu::core
