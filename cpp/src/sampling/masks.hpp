// What an inpainting mask means for the latent, and for the finished picture.
#pragma once

#include "request/edit.hpp"

namespace tsubu::core {

// In the latent's shape [channels, H/16, W/16]: 1 in each cell that has no pixel to repaint.
std::vector<float> kept_cells(const Edit& edit, int64_t channels);

// Keeps the decoder's colours [H, W, 3] inside the mask, and puts exactly the input's outside it.
void paste(std::span<float> colours, const Edit& edit);

}  // namespace tsubu::core
