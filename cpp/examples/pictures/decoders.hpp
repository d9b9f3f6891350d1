// One decoder for each kind of file. They throw `Refusal` or `Damage`.
#pragma once

#include <stdexcept>
#include <string_view>

#include "picture.hpp"

// It reads on from the file's name.
struct Refusal : std::runtime_error {
    using std::runtime_error::runtime_error;
};

struct Damage : Refusal {
    explicit Damage(const std::string& cause)
        : Refusal("can't be decoded (" + cause + "); copy it again, or save it as PNG") {}
};

// As the file has it.
struct Stored : Picture {
    std::string exif, colour_profile;
    bool is_cmyk = false;  // with 255 for no ink

    // Before any pixel is decoded.
    void make_room(uint32_t width, uint32_t height) {
        if (uint64_t{width} * height > TSUBU_MAX_PIXELS) {
            throw Refusal("is past the limit of " + std::to_string(TSUBU_MAX_PIXELS / 1'000'000) +
                          " megapixels; scale it down");
        }
        size = {int32_t(width), int32_t(height)};
        levels.resize(size_t{width} * height * 4);
    }

    uint8_t* row(size_t y) { return &levels[y * size_t(size.width) * 4]; }
};

// libpng and libjpeg leave by longjmp, which must cross no owner. So the caller owns the result.
void decode_png(std::string_view file, Stored& picture);
void decode_jpeg(std::string_view file, Stored& picture);
void decode_webp(std::string_view file, Stored& picture);
