// All that the library asks of ICU. Text is valid UTF-8 unless a function says otherwise.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tsubu::core {

// Nothing if `bytes` is not valid UTF-8.
std::optional<size_t> count_characters(std::string_view bytes);

// Any bytes as one valid line for a message, cut to `limit` UTF-16 units.
std::string printable(std::string_view bytes, int limit = 4000);

std::string to_utf8(char32_t character);

// The model card's preparation of a prompt, as tsubu_runtime.text.tidy does it.
std::string tidy(std::string_view text);

// NFC as the tokenizers library does it.
std::string tokenizers_nfc(std::string_view text);

// A regular expression that any number of threads may use at once.
class Pattern {
public:
    // Throws std::invalid_argument for a malformed one.
    explicit Pattern(std::string_view expression);

    bool matches(std::string_view text) const;

    // The matches and the stretches between them, in order, as the tokenizers library finds them.
    std::vector<std::string> isolate(std::string_view text) const;

private:
    struct Compiled;
    std::shared_ptr<const Compiled> compiled_;
};

}  // namespace tsubu::core
