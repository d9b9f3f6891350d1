// Ownership and exceptions over tsubu.h, whose threading rule and field descriptions hold here too. C++17.
//
//     tsubu::Pipeline pipeline("engines/small");
//     tsubu::Request request;
//     request.prompt = "a red fox";
//     tsubu::Result result = pipeline.generate(request);
//     show(result[0].pixels);
#pragma once

#include <tsubu/tsubu.h>

#include <algorithm>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace tsubu {

class Error : public std::runtime_error {
public:
    Error(tsubu_status status, const char* message) : std::runtime_error(message), status_(status) {}
    tsubu_status status() const noexcept { return status_; }

private:
    tsubu_status status_;
};

namespace detail {

inline void check(tsubu_status status) {
    if (status != TSUBU_OK) throw Error(status, tsubu_last_error());
}

// A NUL would end the C string early. Prompts lose all control characters alike, so another stands in for it.
inline std::string without_nul(std::string text) {
    std::replace(text.begin(), text.end(), '\0', '\1');
    return text;
}

}  // namespace detail

struct Request {
    std::string prompt, negative_prompt;
    std::string sampler = tsubu_default_request().sampler;
    tsubu_size size{};
    int32_t steps = tsubu_default_request().steps;
    int32_t count = 1;
    double guidance = tsubu_default_request().guidance;
    std::optional<uint64_t> seed;
    tsubu_size original_size{};
    int32_t crop_left = 0, crop_top = 0;
    std::vector<float> latents;
    // Return false to cancel. An exception cancels too, and comes out of `generate`.
    std::function<bool(int32_t done, int32_t total)> progress;
    std::optional<double> tolerance = std::nullopt;
    tsubu_pixels image{}, mask_image{};  // their data must outlive `generate`
    std::optional<double> strength = std::nullopt;
};

struct Tokens {
    std::vector<int32_t> ids;
    size_t dropped;
};

class Result {
public:
    explicit Result(tsubu_result* handle) : handle_(handle, tsubu_result_free) {}

    size_t size() const { return tsubu_result_count(handle_.get()); }

    const tsubu_image& operator[](size_t index) const {
        if (const tsubu_image* image = tsubu_result_image(handle_.get(), index)) return *image;
        throw Error(TSUBU_ERROR_REQUEST, "the result has no such image; use an index below its size");
    }

    std::string_view png(size_t index) const {
        const char* bytes = nullptr;
        size_t length = 0;
        detail::check(tsubu_result_png(handle_.get(), index, &bytes, &length));
        return {bytes, length};
    }

private:
    std::unique_ptr<tsubu_result, decltype(&tsubu_result_free)> handle_;
};

class Pipeline {
public:
    explicit Pipeline(const std::string& bundle, const tsubu_options& options = tsubu_default_options()) {
        tsubu_pipeline* handle = nullptr;
        detail::check(tsubu_open(detail::without_nul(bundle).c_str(), &options, &handle));
        handle_.reset(handle);
    }

    const tsubu_info& info() const { return *tsubu_pipeline_info(handle_.get()); }

    Tokens tokenize(const std::string& prompt) const {
        int32_t ids[TSUBU_MAX_TOKENS];
        size_t length = 0, dropped = 0;
        detail::check(tsubu_tokenize(handle_.get(), detail::without_nul(prompt).c_str(), ids, &length, &dropped));
        return {{ids, ids + length}, dropped};
    }

    Result generate(const Request& request) const {
        struct Call {
            const Request& request;
            std::exception_ptr thrown;
        } call{request, nullptr};
        const std::string prompt = detail::without_nul(request.prompt);
        const std::string negative_prompt = detail::without_nul(request.negative_prompt);
        const std::string sampler = detail::without_nul(request.sampler);

        tsubu_request plain = tsubu_default_request();
        plain.prompt = prompt.c_str();
        plain.negative_prompt = negative_prompt.c_str();
        plain.sampler = sampler.c_str();
        plain.size = request.size;
        plain.steps = request.steps;
        plain.count = request.count;
        plain.guidance = request.guidance;
        plain.seed = request.seed ? &*request.seed : nullptr;
        plain.original_size = request.original_size;
        plain.crop_left = request.crop_left;
        plain.crop_top = request.crop_top;
        plain.latents = request.latents.empty() ? nullptr : request.latents.data();
        plain.latents_length = request.latents.size();
        plain.tolerance = request.tolerance ? &*request.tolerance : nullptr;
        plain.image = request.image;
        plain.mask_image = request.mask_image;
        plain.strength = request.strength ? &*request.strength : nullptr;
        plain.user = &call;
        if (request.progress) {
            plain.progress = [](void* user, int32_t done, int32_t total) {
                Call& running = *static_cast<Call*>(user);
                try {
                    return running.request.progress(done, total);
                } catch (...) {
                    running.thrown = std::current_exception();
                    return false;
                }
            };
        }

        tsubu_result* result = nullptr;
        const tsubu_status status = tsubu_generate(handle_.get(), &plain, &result);
        if (call.thrown) std::rethrow_exception(call.thrown);
        detail::check(status);
        return Result(result);
    }

    // Only inside a request's `progress`. Nothing for an image that isn't being sampled now.
    std::optional<tsubu_pixels> preview(size_t index = 0) const {
        tsubu_pixels pixels{};
        detail::check(tsubu_preview(handle_.get(), index, &pixels));
        return pixels.data ? std::optional(pixels) : std::nullopt;
    }

private:
    std::unique_ptr<tsubu_pipeline, decltype(&tsubu_close)> handle_{nullptr, tsubu_close};
};

}  // namespace tsubu
