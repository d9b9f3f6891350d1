#include "sampling/masks.hpp"

namespace tsubu::core {
namespace {

constexpr int feather = 4;  // pixels from the mask's edge, inwards, at which the new picture has its full share

// By one pixel in all eight directions. The picture's border is no edge.
Raster eroded(const Raster& inside) {
    const int64_t width = inside.size.width, height = inside.size.height;
    Raster rows = inside;
    for (int64_t at = 0; at < (height - 1) * width; ++at) {
        rows.levels[at] &= inside.levels[at + width];
        rows.levels[at + width] &= inside.levels[at];
    }
    Raster both = rows;
    for (int64_t y = 0; y < height; ++y) {
        for (int64_t at = y * width; at < (y + 1) * width - 1; ++at) {
            both.levels[at] &= rows.levels[at + 1];
            both.levels[at + 1] &= rows.levels[at];
        }
    }
    return both;
}

}  // namespace

std::vector<float> kept_cells(const Edit& edit, int64_t channels) {
    const int64_t width = edit.pixels.size.width, height = edit.pixels.size.height;
    std::vector<float> plane(height / cell * (width / cell), edit.mask ? 1 : 0), latent;
    for (int64_t at = 0; edit.mask && at < height * width; ++at) {
        if (edit.mask->levels[at]) plane[at / width / cell * (width / cell) + at % width / cell] = 0;
    }
    for (int64_t channel = 0; channel < channels; ++channel) latent.insert(latent.end(), plane.begin(), plane.end());
    return latent;
}

void paste(std::span<float> colours, const Edit& edit) {
    if (!edit.mask) return;
    Raster inside = *edit.mask;
    std::vector<float> shares(inside.levels.size());
    for (int round = 0; round < feather; ++round, inside = eroded(inside)) {
        for (size_t at = 0; at < shares.size(); ++at) shares[at] += inside.levels[at] / float(feather);
    }
    for (size_t at = 0; at < colours.size(); ++at) {
        colours[at] = edit.pixels.levels[at] / 255.0f * (1 - shares[at / 3]) + colours[at] * shares[at / 3];
    }
}

}  // namespace tsubu::core
