#include "request/job.hpp"

#include <charconv>
#include <random>
#include <utility>

#include "error.hpp"
#include "text/unicode.hpp"

namespace tsubu::core {
namespace {

std::string format(tsubu_size size) { return concat(size.width, 'x', size.height); }

// As Python's repr.
std::string format(double value) {
    const double size = std::abs(value);
    const bool plain = size == 0 || (size >= 1e-4 && size < 1e16);
    char digits[32];
    const auto style = plain ? std::chars_format::fixed : std::chars_format::scientific;
    const std::string text(digits, std::to_chars(digits, std::end(digits), value, style).ptr);
    return plain && text.find('.') == text.npos ? text + ".0" : text;
}

// A value in the line of settings: as it is, or as a JSON string where a reader would split it.
std::string field(const std::string& value) {
    const std::string line = tidy(value);
    if (line.find_first_of(",:\"") == line.npos) return line;
    std::string quoted;
    for (const char letter : line) {
        if (letter == '"' || letter == '\\') quoted += '\\';
        quoted += letter;
    }
    return '"' + quoted + '"';
}

template <class T>
T whole_number(const char* name, T value, std::integral auto low, std::integral auto high) {
    if (std::cmp_less(value, low) || std::cmp_greater(value, high)) {
        fail(TSUBU_ERROR_REQUEST, name, " must be a whole number from ", low, " to ", high, ", not ", value);
    }
    return value;
}

size_t find_sampler(const char* name, const Manifest& manifest) {
    std::string wanted = name, names;
    for (char& letter : wanted) letter = letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter;
    for (size_t index = 0; index < manifest.samplers.size(); ++index) {
        if (manifest.samplers[index].name == wanted) return index;
        append(names, manifest.samplers[index].name);
    }
    fail(TSUBU_ERROR_REQUEST, "there is no sampler '", printable(name, 40), "'; choose from ", names);
}

size_t find_bucket(tsubu_size size, const Manifest& manifest) {
    std::string sizes;
    for (size_t index = 0; index < manifest.buckets.size(); ++index) {
        if (same(size, {0, 0}) || same(size, manifest.buckets[index].size)) return index;
        append(sizes, format(manifest.buckets[index].size));
    }
    fail(TSUBU_ERROR_REQUEST, "this bundle has no ", format(size), " bucket; choose from ", sizes);
}

double check_tolerance(double value, const Manifest& manifest) {
    if (!(value >= 0 && value <= 1))
        fail(TSUBU_ERROR_REQUEST, "tolerance must be a number from 0 to 1, not ", format(value));
    if (value != 0 && !manifest.contract.takes("tolerance")) {
        fail(TSUBU_ERROR_REQUEST,
             "this bundle has no error control; leave the tolerance out, or build the bundle again with this tsubu");
    }
    return value;
}

bool is_given(const tsubu_pixels& pixels) { return pixels.data || !same(pixels.size, {0, 0}); }

// Gives the strength, or nothing for a request that edits nothing.
std::optional<double> check_edit(const tsubu_request& request, const Manifest& manifest) {
    const bool masked = is_given(request.mask_image);
    if (!is_given(request.image)) {
        if (!masked && !request.strength) return std::nullopt;
        fail(TSUBU_ERROR_REQUEST, masked ? "a mask" : "a strength",
             " needs an image to edit; give one, or leave it out");
    }
    if (!manifest.contract.can_edit()) {
        fail(TSUBU_ERROR_REQUEST,
             "this bundle can't edit pictures, since it lacks the VAE's encoder; build it again with this tsubu");
    }
    const double strength = request.strength ? *request.strength : masked ? 1 : 0.75;
    if (!(strength > 0 && strength <= 1)) {
        fail(TSUBU_ERROR_REQUEST, "strength must be a number above 0 and at most 1, not ", format(strength));
    }
    check_pixels(request.image, "the image");
    if (masked) check_pixels(request.mask_image, "the mask");
    return strength;
}

Framing frame(const tsubu_request& request, tsubu_size size, const Manifest& manifest) {
    const int64_t max_side = manifest.limits.max_original_side;
    const tsubu_size original = same(request.original_size, {0, 0}) ? size : request.original_size;
    for (const int32_t side : {original.width, original.height}) whole_number("original_size", side, 1, max_side);
    const Framing framing{size, original, whole_number("crop_left", request.crop_left, 0, max_side),
                          whole_number("crop_top", request.crop_top, 0, max_side), manifest.size_rounding};
    if (const auto [across, down] = framing.slack(); framing.left > across || framing.top > down) {
        fail(TSUBU_ERROR_REQUEST, "a crop at top ", framing.top, ", left ", framing.left,
             " leaves the original: resized to cover ", format(size), ", it allows top ", down, ", left ", across,
             " at most. Give an original_size of another shape, or a smaller offset");
    }
    return framing;
}

std::span<const float> check_latents(const tsubu_request& request, tsubu_size size, int64_t channels) {
    if (!request.latents && !request.latents_length) return {};
    const Shape shape{request.count, channels, size.height / cell, size.width / cell};
    const std::span latents(request.latents, request.latents ? request.latents_length : 0);
    if (latents.size() != item_count(shape)) {
        fail(TSUBU_ERROR_REQUEST, "latents has ", latents.size(), " values, but this call needs the shape (", shape[0],
             ", ", shape[1], ", ", shape[2], ", ", shape[3], ")");
    }
    if (!std::ranges::all_of(latents, [](float value) { return std::abs(value) <= 1000; })) {
        fail(TSUBU_ERROR_REQUEST, "latents holds NaN or values past 1000; pass standard normal noise");
    }
    return latents;
}

}  // namespace

Job plan(const tsubu_request& request, const Manifest& manifest, const Tokenizer& tokenizer) {
    const Limits& limits = manifest.limits;
    if (!request.prompt) fail(TSUBU_ERROR_REQUEST, "the request has no prompt; set one, or \"\" for the empty prompt");
    if (!(request.guidance >= 0 && request.guidance <= limits.max_guidance)) {
        fail(TSUBU_ERROR_REQUEST, "the guidance scale must be a number from 0 to ", limits.max_guidance, ", not ",
             format(request.guidance));
    }
    Job job;
    job.guidance = request.guidance;
    job.count = whole_number("the number of images", request.count, 1, limits.max_images);
    job.steps = whole_number("steps", request.steps, limits.min_steps, limits.max_steps);
    job.sampler = find_sampler(request.sampler ? request.sampler : tsubu_default_request().sampler, manifest);
    job.tolerance = check_tolerance(request.tolerance ? *request.tolerance : manifest.tolerance, manifest);
    job.seed =
        request.seed ? whole_number("seed", *request.seed, 0, UINT64_MAX - job.count + 1) : std::random_device()();
    const std::optional<double> strength = check_edit(request, manifest);
    const bool follows_image = strength && same(request.size, {0, 0});
    job.bucket = find_bucket(follows_image ? nearest_bucket(request.image.size, manifest) : request.size, manifest);
    job.framing = frame(request, manifest.buckets[job.bucket].size, manifest);
    job.latents = check_latents(request, job.framing.size, manifest.boundary_mean.shape[0]);
    job.prompt = tokenizer(request.prompt);
    job.negative_prompt = tokenizer(request.negative_prompt ? request.negative_prompt : "");
    // At strength 1 with no mask, the image leaves no trace but its shape.
    if (strength && (*strength < 1 || request.mask_image.data))
        job.edit = make_edit(request, job.framing.size, *strength);
    return job;
}

std::string parameters(const Job& job, int32_t image, const Manifest& manifest, const Target& target) {
    const Framing& framing = job.framing;
    // Readers take any line that starts so for the negative prompt, and have no escape. A DEL in front stops them,
    // and is dropped from a prompt like every control character.
    const char* guard = job.prompt.text.starts_with("Negative prompt:") ? "\x7f" : "";
    std::string text =
        concat(guard, job.prompt.text, "\nNegative prompt: ", job.negative_prompt.text, "\nSteps: ", job.steps,
               ", Sampler: ", field(manifest.samplers[job.sampler].label), ", CFG scale: ", format(job.guidance));
    if (job.latents.empty()) text += concat(", Seed: ", job.seed + image);
    text += concat(", Size: ", format(framing.size), ", Model hash: ", field(manifest.model_hash),
                   ", Model: ", field(manifest.model_name), ", Snapshot: ", manifest.snapshot,
                   ", Backend: ", target.backend, ", Precision: ", target.precision,
                   ", Tolerance: ", format(job.tolerance));
    if (job.edit) {
        text += concat(", Edit: ", job.edit->mask ? "inpainting" : "image to image",
                       ", Denoising strength: ", format(job.edit->strength));
    }
    if (!same(framing.original, framing.size)) {
        text += concat(", Original size: ", format(framing.original), ", Crop top: ", framing.top,
                       ", Crop left: ", framing.left);
    }
    return text;
}

}  // namespace tsubu::core
