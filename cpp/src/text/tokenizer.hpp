// From a prompt to token ids, by the bundle's tokenizer.json.
#pragma once

#include "bundle/bundle.hpp"
#include "text/bpe.hpp"
#include "text/unicode.hpp"

namespace tsubu::core {

struct Prompt {
    std::string text;  // as the model reads it: one tidy line
    std::vector<int32_t> ids;
    size_t dropped;

    bool empty() const { return ids.size() == 1; }
};

class Tokenizer {
public:
    explicit Tokenizer(Bundle& bundle);

    // Refuses invalid UTF-8 and text past the bundle's limit.
    Prompt operator()(std::string_view text) const;

private:
    using AddedTokens = std::vector<std::pair<std::string, int32_t>>;  // longest first

    void read_pre_tokenizer(const Json& json);
    void read_added_tokens(const Json& json, int64_t id_count);
    std::string normalize(std::string_view text) const;
    void encode_plain(std::string_view text, size_t split, std::vector<int32_t>& ids) const;

    int32_t eos_id_;
    size_t max_characters_;
    bool nfc_ = false;
    AddedTokens before_normalizing_, after_normalizing_;
    std::vector<Pattern> splits_;
    std::optional<Bpe> bpe_;
};

}  // namespace tsubu::core
