#include "request/raster.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace tsubu::core {
namespace {

constexpr int weight_bits = 22;

double sinc(double x) { return x == 0 ? 1 : std::sin(x * std::numbers::pi) / (x * std::numbers::pi); }

// One axis of a resize: the `length` pixels from `start` to `end` of the `whole` that there are.
class Stretch {
public:
    Stretch(int32_t whole, float start, float end, int32_t length, Filter filter)
        : length(length),
          whole_(whole),
          start_(start),
          scale_(double(end - start) / length),
          blur_(std::max(scale_, 1.0)),
          filter_(filter) {}

    // The input's pixels that count for an output pixel, from the first to past the last.
    std::pair<int64_t, int64_t> window(int32_t at) const {
        const double reach = radius() * blur_;
        return {std::max<int64_t>(int64_t(centre(at) - reach + 0.5), 0),
                std::min<int64_t>(int64_t(centre(at) + reach + 0.5), whole_)};
    }

    // Those that count for any.
    std::pair<int64_t, int64_t> used() const { return {window(0).first, window(length - 1).second}; }

    // For the window's pixels, in fixed point.
    std::vector<int64_t> weights(int32_t at) const {
        std::vector<double> shares;
        double total = 0;
        for (auto [pixel, end] = window(at); pixel < end; ++pixel) {
            total += shares.emplace_back(kernel((double(pixel) - centre(at) + 0.5) * (1 / blur_)));
        }
        std::vector<int64_t> fixed;
        for (const double share : shares) fixed.push_back(std::llround(std::ldexp(share / total, weight_bits)));
        return fixed;
    }

    const int32_t length;

private:
    double centre(int32_t at) const { return start_ + (at + 0.5) * scale_; }
    double radius() const { return filter_ == Filter::lanczos ? 3 : 1; }

    double kernel(double x) const {
        if (std::abs(x) >= radius()) return 0;
        return filter_ == Filter::lanczos ? sinc(x) * sinc(x / 3) : 1 - std::abs(x);
    }

    const int32_t whole_;
    const double start_, scale_, blur_;
    const Filter filter_;
};

// A picture as lines of pixels, which may be its rows or its columns. The steps are in bytes.
struct Lines {
    const uint8_t* levels;
    int64_t count, line_step, pixel_step;
    int32_t channels;
    int64_t first_pixel;  // the one of each line that `levels` starts with
};

// Each line becomes a column of the result.
Raster stretched_into_columns(const Lines& lines, const Stretch& stretch) {
    Raster result({int32_t(lines.count), stretch.length}, lines.channels);
    uint8_t* out = result.levels.data();
    for (int32_t at = 0; at < stretch.length; ++at) {
        const std::vector<int64_t> weights = stretch.weights(at);
        const uint8_t* window = lines.levels + (stretch.window(at).first - lines.first_pixel) * lines.pixel_step;
        for (int64_t line = 0; line < lines.count; ++line) {
            for (int32_t channel = 0; channel < lines.channels; ++channel) {
                int64_t sum = 1 << (weight_bits - 1), place = line * lines.line_step + channel;
                for (const int64_t weight : weights) {
                    sum += weight * window[place];
                    place += lines.pixel_step;
                }
                *out++ = uint8_t(std::clamp<int64_t>(sum >> weight_bits, 0, 255));
            }
        }
    }
    return result;
}

Lines rows_of(const Raster& raster, int64_t first_pixel) {
    return {raster.levels.data(), raster.size.height, int64_t(raster.view().stride),
            raster.channels,      raster.channels,    first_pixel};
}

Raster transposed(const Raster& picture) {
    Raster result({picture.size.height, picture.size.width}, picture.channels);
    auto out = result.levels.begin();
    for (int64_t x = 0; x < picture.size.width; ++x) {
        for (int64_t y = 0; y < picture.size.height; ++y) {
            out = std::copy_n(&picture.levels[(y * picture.size.width + x) * picture.channels], picture.channels, out);
        }
    }
    return result;
}

// Along its rows, and then along its columns. Levels are rounded in between.
Raster rows_first(const Raster& picture, const Stretch& across, const Stretch& down) {
    const auto [top, bottom] = down.used();
    Lines rows = rows_of(picture, 0);
    rows.levels += top * rows.line_step;
    rows.count = bottom - top;
    const Raster columns = stretched_into_columns(rows, across);
    return stretched_into_columns(rows_of(columns, top), down);
}

}  // namespace

Raster resized(const Raster& picture, Box box, tsubu_size size, Filter filter) {
    const Stretch across(picture.size.width, box.left, box.right, size.width, filter);
    const Stretch down(picture.size.height, box.top, box.bottom, size.height, filter);
    // The order shows in the rounding. It also keeps a tall, thin picture from growing before it shrinks.
    const int64_t narrower = picture.size.width - size.width, lower = picture.size.height - size.height;
    if (lower > 0 && lower > 2 * narrower) return transposed(rows_first(transposed(picture), down, across));
    return rows_first(picture, across, down);
}

}  // namespace tsubu::core
