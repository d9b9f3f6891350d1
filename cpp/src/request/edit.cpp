#include "request/edit.hpp"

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

// A mask with transparency is white strokes on nothing, or else a sheet with holes where to repaint.
bool has_holes(const tsubu_pixels& mask) {
    bool opaque = true;
    std::array<bool, 256> shown{};
    for_each_colour(mask, [&](Colour colour) {
        opaque &= colour.alpha == 255;
        shown[colour.grey()] |= colour.alpha >= 128;
    });
    if (opaque) return false;
    std::vector<int> greys;
    for (int level = 0; level < 256; ++level) {
        if (shown[level]) greys.push_back(level);
    }
    const auto black = [](int level) { return level < 32; };
    if (std::ranges::all_of(greys, black)) return true;
    if (std::ranges::all_of(greys, [&](int level) { return black(level) || level >= 224; })) return false;
    if (greys.back() - greys.front() < 8) {
        fail(TSUBU_ERROR_REQUEST,
             "the mask is one colour on transparency, which could mean either part; paint it in white");
    }
    return true;
}

// Grey levels, where white means repaint.
Raster repainted(const tsubu_pixels& mask) {
    const bool holes = has_holes(mask);
    Raster grey(mask.size, 1);
    uint8_t* out = grey.levels.data();
    for_each_colour(mask, [&](Colour colour) { *out++ = holes ? 255 - colour.alpha : colour.over(colour.grey(), 0); });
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

// Stretched over the picture and cropped with it. One of the result's size is taken to be drawn on a result.
Raster laid_over(const Raster& mask, tsubu_size picture, tsubu_size size) {
    if (same(mask.size, size)) return mask;
    const double scale = std::max(double(size.width) / picture.width, double(size.height) / picture.height);
    const auto margin = [&](int32_t own, int32_t whole) { return std::max(0.0, 1 - own / (scale * whole)) / 2; };
    const double across = margin(size.width, picture.width), down = margin(size.height, picture.height);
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
