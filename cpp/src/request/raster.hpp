// Pictures of 8-bit levels, and resizing them as Pillow does, so that both runtimes edit the same pixels.
#pragma once

#include <tsubu/tsubu.h>

#include <vector>

namespace tsubu::core {

struct Raster {
    Raster(tsubu_size size, int32_t channels)
        : size(size), channels(channels), levels(size_t(size.width) * size.height * channels) {}

    tsubu_pixels view() const { return {levels.data(), size, channels, size_t(size.width) * channels}; }

    tsubu_size size;
    int32_t channels;
    std::vector<uint8_t> levels;  // [height, width, channels]
};

// A part of a picture, in pixels. Pillow rounds it to FP32 too.
struct Box {
    float left, top, right, bottom;
};

enum class Filter { bilinear, lanczos };

// That part of the picture, at that size.
Raster resized(const Raster& picture, Box box, tsubu_size size, Filter filter);

}  // namespace tsubu::core
