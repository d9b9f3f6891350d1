// Byte-level BPE on one word.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

namespace tsubu::core {

class Json;

class Bpe {
public:
    // `model` is that key of tokenizer.json. Every id is checked to be below `id_count`.
    Bpe(const Json& model, int64_t id_count);

    void encode(std::string_view word, std::vector<int32_t>& ids) const;

private:
    struct Merge {
        uint64_t pair;
        int32_t rank, id;
    };

    const Merge* find(int32_t left, int32_t right) const;

    std::array<int32_t, 256> byte_ids_;  // -1 where the vocabulary lacks the byte
    std::vector<Merge> merges_;          // sorted by pair
};

}  // namespace tsubu::core
