#include "sampling/patches.hpp"

namespace tsubu::core {
namespace {

// Where the value of a latent's cell lies among its patches.
int64_t place_in_patches(int64_t channel, int64_t y, int64_t x, int64_t channels, tsubu_size size) {
    return ((y / 2 * (size.width / patch) + x / 2) * channels + channel) * 4 + y % 2 * 2 + x % 2;
}

}  // namespace

Tensor to_patches(std::span<const float> latent, tsubu_size size) {
    const int64_t height = size.height / cell, width = size.width / cell,
                  channels = std::ssize(latent) / height / width;
    std::vector<float> patches(latent.size());
    for (int64_t at = 0; at < std::ssize(latent); ++at) {
        patches[place_in_patches(at / width / height, at / width % height, at % width, channels, size)] = latent[at];
    }
    return Tensor::of({height * width / 4, 4 * channels}, std::move(patches));
}

Raster preview_of(const Tensor& patches, tsubu_size size, const Tensor& map) {
    const int64_t channels = map.shape[0] - 1, down = map.shape[1], row = map.shape[2] * 3, block = down * row;
    const int64_t height = size.height / cell, width = size.width / cell;
    const std::span<const float> values = patches.values(), weights = map.values();
    std::vector<float> colours(height * width * block), sums;
    for (int64_t y = 0; y < height; ++y) {
        for (int64_t x = 0; x < width; ++x) {
            sums.assign(weights.end() - block, weights.end());
            for (int64_t channel = 0; channel < channels; ++channel) {
                const float value = values[place_in_patches(channel, y, x, channels, size)];
                for (int64_t at = 0; at < block; ++at) sums[at] += value * weights[channel * block + at];
            }
            for (int64_t line = 0; line < down; ++line) {
                std::copy_n(&sums[line * row], row, &colours[((y * down + line) * width + x) * row]);
            }
        }
    }
    return to_raster(colours, {int32_t(width * map.shape[2]), int32_t(height * down)});
}

Raster to_raster(std::span<const float> colours, tsubu_size size) {
    Raster picture(size, 3);
    std::ranges::transform(colours, picture.levels.begin(), [](float value) {
        return uint8_t(value > 0 ? std::lrint(std::min(value, 1.0f) * 255) : 0);
    });
    return picture;
}

}  // namespace tsubu::core
