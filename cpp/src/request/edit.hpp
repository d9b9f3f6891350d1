// A picture to start from: fitted to a bucket, with its mask and its strength.
#pragma once

#include <optional>

#include "bundle/manifest.hpp"
#include "request/raster.hpp"

namespace tsubu::core {

struct Edit {
    Raster pixels;               // RGB, at the size of the result
    std::optional<Raster> mask;  // 1 where it is repainted, and 0 elsewhere
    double strength;

    int32_t first_step(int32_t steps) const { return steps - std::max(1, int32_t(steps * strength)); }
};

// The nearest in shape, so that little is cropped. Among equals, the nearest in scale.
tsubu_size nearest_bucket(tsubu_size size, const Manifest& manifest);

// Refuses pixels that are malformed or past the limit. `name` is for the message.
void check_pixels(const tsubu_pixels& pixels, const char* name);

// Of a request whose pixels are checked.
Edit make_edit(const tsubu_request& request, tsubu_size size, double strength);

}  // namespace tsubu::core
