#pragma once

#include <tsubu/tsubu.h>

#include <string>

namespace tsubu::core {

// A PNG file's bytes, with the image's parameters as the text chunk `parameters`.
std::string encode_png(const tsubu_image& image);

}  // namespace tsubu::core
