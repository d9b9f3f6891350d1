// Size and crop conditioning.
#pragma once

#include <tsubu/tsubu.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

namespace tsubu::core {

inline bool same(tsubu_size a, tsubu_size b) { return a.width == b.width && a.height == b.height; }

// How training computed the scalars: in double precision, in FP32, or in double and then kept in 16 bits.
enum class SizeRounding { float64, float32, float16, bfloat16 };

// To a significand of that many bits. Halves round to even.
inline double rounded(double value, int bits = 24) {
    int exponent = 0;
    const double fraction = std::frexp(value, &exponent);
    return std::ldexp(std::nearbyint(std::ldexp(fraction, bits)), exponent - bits);
}

// A picture as a crop of an original that was resized to just cover it.
struct Framing {
    tsubu_size size, original;
    int32_t left, top;
    SizeRounding rounding;

    // How far the crop can move right, and down. Halves round to even, as in Python.
    std::pair<int64_t, int64_t> slack() const {
        const double scale = std::max(double(size.width) / original.width, double(size.height) / original.height);
        return {std::llrint(original.width * scale) - size.width, std::llrint(original.height * scale) - size.height};
    }

    // [448]. The angles reach 2^31 pi, so each rounding below decides the values and must stay where it is.
    std::vector<float> features() const {
        const auto [across, down] = slack();
        const auto octaves = [](int32_t side) { return std::log2(side / 512.0); };
        const double ratio = double(size.width) / size.height;
        const double aspect = rounding == SizeRounding::float32
                                  ? rounded(std::log(rounded(ratio))) / rounded(std::log(4.0))
                                  : std::log(ratio) / std::log(4.0);
        const int bits = rounding == SizeRounding::bfloat16 ? 8 : rounding == SizeRounding::float16 ? 11 : 24;
        const double scalars[] = {std::clamp(octaves(original.width), -3.0, 3.0),
                                  std::clamp(octaves(original.height), -3.0, 3.0),
                                  octaves(size.width),
                                  octaves(size.height),
                                  left / std::max(double(across), 1.0),
                                  top / std::max(double(down), 1.0),
                                  aspect};
        std::vector<float> values;
        for (const double scalar : scalars) {
            const double angle = std::numbers::pi_v<float> * float(rounded(scalar, bits));
            for (int octave = 0; octave < 32; ++octave) values.push_back(float(std::sin(std::ldexp(angle, octave))));
            for (int octave = 0; octave < 32; ++octave) values.push_back(float(std::cos(std::ldexp(angle, octave))));
        }
        return values;
    }
};

}  // namespace tsubu::core
