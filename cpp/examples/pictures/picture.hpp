// Reads pictures as people have them, and gives the pixels that Python's runtime gets from Pillow.
#pragma once

#include <tsubu/tsubu.h>

#include <string>
#include <vector>

struct Picture {
    tsubu_size size{};
    std::vector<uint8_t> levels;  // [height, width, 4]

    tsubu_pixels pixels() const { return {levels.data(), size, 4, 0}; }
};

// A PNG, JPEG or WebP file as RGBA, upright and in sRGB. Throws the cause and the remedy in one line.
Picture read_picture(const std::string& path);
