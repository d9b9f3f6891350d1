// Between a latent [channels, H/16, W/16], the sampler's 2x2 patches of it, and colours.
#pragma once

#include "bundle/manifest.hpp"
#include "request/raster.hpp"

namespace tsubu::core {

// [H/32 * W/32, 4 * channels], for a picture of that size.
Tensor to_patches(std::span<const float> latent, tsubu_size size);

// Through the manifest's linear map, which gives a few pixels for each cell of the latent.
Raster preview_of(const Tensor& patches, tsubu_size size, const Tensor& map);

// Colours [H, W, 3] from 0 to 1 as levels. Others are clipped, and NaN is black.
Raster to_raster(std::span<const float> colours, tsubu_size size);

}  // namespace tsubu::core
