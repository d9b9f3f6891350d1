// `torch.randn` under a CUDA generator, so that a seed gives the model card's picture anywhere.
#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>
#include <span>

namespace tsubu::core {

// Element i is the first Box-Muller output of Philox4x32-10 on subsequence i.
inline void fill_noise(uint64_t seed, std::span<float> values) {
    constexpr float unit = 0x1p-32f, turn = float(2 * std::numbers::pi * 0x1p-32);
    for (uint64_t index = 0; index < values.size(); ++index) {
        uint32_t c0 = 0, c1 = 0, c2 = uint32_t(index), c3 = uint32_t(index >> 32);
        uint32_t k0 = uint32_t(seed), k1 = uint32_t(seed >> 32);
        for (int round = 0; round < 10; ++round, k0 += 0x9E3779B9, k1 += 0xBB67AE85) {
            const uint64_t first = c0 * uint64_t{0xD2511F53}, second = c2 * uint64_t{0xCD9E8D57};
            c0 = uint32_t(second >> 32) ^ c1 ^ k0;
            c1 = uint32_t(second);
            c2 = uint32_t(first >> 32) ^ c3 ^ k1;
            c3 = uint32_t(first);
        }
        // Through double precision, the logarithm and the sine are rounded rightly, whatever the C library.
        const float radius = std::sqrt(-2 * float(std::log(double(float(c0) * unit + unit / 2))));
        values[index] = radius * float(std::sin(double(float(c1) * turn + turn / 2)));
    }
}

}  // namespace tsubu::core
