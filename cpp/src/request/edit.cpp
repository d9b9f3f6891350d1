#include "request/edit.hpp"

#include <numeric>

#include "error.hpp"

namespace tsubu::core {
namespace {

struct Colour {
    int red, green, blue, alpha;

    int grey() const { return (19595 * red + 38470 * green + 7471 * blue + 0x8000) >> 16; }  // ITU-R BT.601
    uint8_t over(int level, int ground) const { return uint8_t((level * alpha + ground * (255 - alpha) + 127) / 255); }
};

void for_each_colour(const tsubu_pixels& pixels, const auto& visit) {
    const size_t stride = pixels.stride ? pixels.stride : size_t(pixels.size.width) * pixels.channels;
    const bool coloured = pixels.channels >= 3, has_alpha = pixels.channels % 2 == 0;
    for (int32_t y = 0; y < pixels.size.height; ++y) {
        const uint8_t* at = pixels.data + y * stride;
        for (int32_t x = 0; x < pixels.size.width; ++x, at += pixels.channels) {
            visit(Colour{at[0], at[coloured ? 1 : 0], at[coloured ? 2 : 0], has_alpha ? at[pixels.channels - 1] : 255});
        }
    }
}

// RGB, on white.
Raster flattened(const tsubu_pixels& pixels) {
    Raster picture(pixels.size, 3);
    uint8_t* out = picture.levels.data();
    for_each_colour(pixels, [&](Colour colour) {
        for (const int level : {colour.red, colour.green, colour.blue}) *out++ = colour.over(level, 255);
    });
    return picture;
}

constexpr int dark = 32, half = 128, light = 224;

struct Survey {
    std::array<int64_t, 256> greys{};  // of the pixels that are at least half opaque
    int64_t coloured = 0, rim = 0;     // a corner counts twice on the rim
    bool blank = true;

    explicit Survey(const tsubu_pixels& mask) {
        const auto [width, height] = mask.size;
        int64_t index = 0;
        for_each_colour(mask, [&](Colour colour) {
            const int64_t x = index % width, y = index++ / width;
            blank &= !colour.alpha;
            if (colour.alpha < half) return;
            ++greys[colour.grey()];
            coloured += std::max(std::abs(colour.red - colour.green), std::abs(colour.green - colour.blue)) >= dark;
            rim += (x == 0) + (x == width - 1) + (y == 0) + (y == height - 1);
        });
    }

    int64_t count(int first, int end) const { return std::reduce(greys.begin() + first, greys.begin() + end); }
};

enum class Kind { white_on_black, strokes, holes };

// Where two readings are plausible, the mask is refused. A sheet with holes reaches the rim, and strokes mostly don't.
Kind kind_of(const tsubu_pixels& mask) {
    const auto refuse = [](const char* problem) {
        fail(TSUBU_ERROR_REQUEST, "the mask ", problem, "; paint what should change in white, on black");
    };
    const Survey survey(mask);
    const int64_t solid = survey.count(0, 256);
    if (solid == int64_t{mask.size.width} * mask.size.height) {
        if (double(survey.coloured) / solid > 0.05) refuse("is in colour, like a picture");
        return Kind::white_on_black;
    }
    if (survey.blank) return Kind::holes;
    if (!solid) refuse("has only strokes that are more than half transparent");
    int lowest = 0, highest = 255;
    while (!survey.greys[lowest]) ++lowest;
    while (!survey.greys[highest]) --highest;
    const double rim = survey.rim / (2.0 * (mask.size.width + mask.size.height));
    const bool is_a_picture = highest - lowest >= 8 && survey.count(dark, light) >= 0.1 * solid;
    const bool as_strokes = lowest >= half && rim <= 0.9, as_a_sheet = (highest < dark || is_a_picture) && rim >= 0.1;
    if (as_strokes == as_a_sheet) refuse("could mean its transparent part or its painted one");
    return as_strokes ? Kind::strokes : Kind::holes;
}

// Grey levels, where white means repaint.
Raster repainted(const tsubu_pixels& mask) {
    const Kind kind = kind_of(mask);
    Raster grey(mask.size, 1);
    uint8_t* out = grey.levels.data();
    for_each_colour(mask, [&](Colour colour) {
        const int ceiling = kind == Kind::strokes ? colour.alpha : 255;
        *out++ = uint8_t(kind == Kind::holes ? 255 - colour.alpha : std::min(colour.grey(), ceiling));
    });
    return grey;
}

// Resized to cover that size, and cropped in the middle.
Raster fitted(const Raster& picture, tsubu_size size) {
    if (same(picture.size, size)) return picture;
    const double width = picture.size.width, height = picture.size.height, shape = double(size.width) / size.height;
    const double wide = width / height > shape ? shape * height : width;
    const double tall = width / height < shape ? width / shape : height;
    const double left = (width - wide) / 2, top = (height - tall) / 2;
    return resized(picture, {float(left), float(top), float(left + wide), float(top + tall)}, size, Filter::lanczos);
}

// Stretched over the picture and cropped with it. One of the result's size was drawn on a result.
Raster laid_over(const Raster& mask, tsubu_size picture, tsubu_size size) {
    const double scale = std::max(double(size.width) / picture.width, double(size.height) / picture.height);
    const auto margin = [&](int32_t own, int32_t whole) { return std::max(0.0, 1 - own / (scale * whole)) / 2; };
    const double across = margin(size.width, picture.width), down = margin(size.height, picture.height);
    if (same(mask.size, size)) {
        if (across + down <= 0.05) return mask;
        fail(TSUBU_ERROR_REQUEST, "the mask has the result's size, and the image another shape, so it could lie over ",
             "either; give it the image's size, or crop the image first");
    }
    const auto [width, height] = mask.size;
    const Box box{float(across * width), float(down * height), float((1 - across) * width), float((1 - down) * height)};
    return resized(mask, box, size, Filter::bilinear);
}

Raster make_mask(const tsubu_pixels& given, tsubu_size picture, tsubu_size size) {
    const auto is_white = [](uint8_t level) { return level >= 128; };
    const Raster grey = repainted(given);
    if (std::ranges::none_of(grey.levels, is_white)) {
        fail(TSUBU_ERROR_REQUEST,
             "the mask frees nothing: none of it is white; paint white (255) where the picture should change");
    }
    Raster mask = laid_over(grey, picture, size);
    if (std::ranges::none_of(mask.levels, is_white)) {
        fail(TSUBU_ERROR_REQUEST, "the mask frees nothing: what it marks is cropped off or vanishes at ", size.width,
             'x', size.height, "; mark more, or choose another size");
    }
    std::ranges::transform(mask.levels, mask.levels.begin(), is_white);
    return mask;
}

}  // namespace

tsubu_size nearest_bucket(tsubu_size size, const Manifest& manifest) {
    const auto distance = [&](const Bucket& bucket) {
        const auto ratio = [](double a, double b) { return std::max(a, b) / std::min(a, b); };
        const double width = bucket.size.width, height = bucket.size.height;
        return std::pair(ratio(size.width * height, size.height * width),
                         ratio(double(size.width) * size.height, width * height));
    };
    return std::ranges::min(manifest.buckets, {}, distance).size;
}

void check_pixels(const tsubu_pixels& pixels, const char* name) {
    const auto [width, height] = pixels.size;
    if (width < 1 || height < 1) fail(TSUBU_ERROR_REQUEST, name, " has no pixels; give its width and its height");
    if (!pixels.data) fail(TSUBU_ERROR_REQUEST, name, " has a size, so its data must not be NULL");
    if (int64_t{width} * height > TSUBU_MAX_PIXELS) {
        fail(TSUBU_ERROR_REQUEST, name, " is past the limit of ", TSUBU_MAX_PIXELS / 1'000'000,
             " megapixels; scale it down");
    }
    if (std::max(width, height) > 65535) {
        fail(TSUBU_ERROR_REQUEST, name, " has a side past the limit of 65535 pixels; crop it");
    }
    if (pixels.channels < 1 || pixels.channels > 4) {
        fail(TSUBU_ERROR_REQUEST, name, " has ", pixels.channels,
             " channels; give 1 (grey), 2 (grey and alpha), 3 (RGB) or 4 (RGBA)");
    }
    const size_t row = size_t(width) * pixels.channels;
    if (pixels.stride && (pixels.stride < row || pixels.stride > size_t(PTRDIFF_MAX / height))) {
        fail(TSUBU_ERROR_REQUEST, name, " has a stride of ", ptrdiff_t(pixels.stride), " for rows of ", row,
             " bytes; give the bytes from the start of a row to that of the one below, or 0");
    }
}

Edit make_edit(const tsubu_request& request, tsubu_size size, double strength) {
    Edit edit{fitted(flattened(request.image), size), std::nullopt, strength};
    if (request.mask_image.data) edit.mask = make_mask(request.mask_image, request.image.size, size);
    return edit;
}

}  // namespace tsubu::core
