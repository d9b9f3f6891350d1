#include "text/tokenizer.hpp"

#include <algorithm>

#include "bundle/json.hpp"

namespace tsubu::core {
namespace {

// What ByteLevel's `use_regex` stands for.
constexpr auto byte_level_split = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// The syntax that means the same to ICU as to Oniguruma, for which a tokenizer's patterns are written.
constexpr auto shared_syntax =
    R"((?:\\[rnsS]|\\p\{[LMN]\}|\(\?(?:i?:|!)|\[\^|\{\d,\d\}(?!\+)|\((?!\?)|[a-z' |)\[\]?+*])+)";

[[noreturn]] void unsupported(std::string_view key, const std::string& value) {
    fail(TSUBU_ERROR_BUNDLE, "the bundle's tokenizer.json has ", key, " = ", printable(value, 200),
         ", which libtsubu doesn't implement; run this bundle with the Python runtime");
}

void require(const Json& json, std::string_view key, std::initializer_list<std::string_view> implemented) {
    const std::string value = json.spelling(key);
    if (std::ranges::find(implemented, value) == implemented.end()) unsupported(key, value);
}

Pattern read_split(const Json& json) {
    require(json, "type", {R"("Split")"});
    require(json, "behavior", {R"("Isolated")"});
    require(json, "invert", {"false"});
    if (json["pattern"].spelling("Regex") != "null") {
        const std::string expression = json["pattern"]["Regex"].text();
        try {
            if (Pattern(shared_syntax).matches(expression)) return Pattern(expression);
        } catch (const std::invalid_argument& error) {
            json["pattern"].damaged(error.what());
        }
    }
    unsupported("pattern", json.spelling("pattern"));
}

// Takes the leftmost, longest added tokens out of `text`, and passes each stretch between them to `rest`.
void extract(std::string_view text, const auto& tokens, std::vector<int32_t>& ids, const auto& rest) {
    size_t start = 0;
    for (size_t at = 0; at < text.size();) {
        const auto token = std::ranges::find_if(tokens, [&](const auto& added) {
            return text[at] == added.first[0] && text.substr(at).starts_with(added.first);
        });
        if (token == tokens.end()) {
            ++at;
            continue;
        }
        rest(text.substr(start, at - start));
        ids.push_back(token->second);
        start = at += token->first.size();
    }
    rest(text.substr(start));
}

}  // namespace

// The post-processor and the decoder are not read: without special tokens, neither changes the ids.
Tokenizer::Tokenizer(Bundle& bundle)
    : eos_id_(bundle.manifest.eos_id), max_characters_(bundle.manifest.limits.max_prompt_characters) {
    simdjson::dom::parser parser;
    const auto file = bundle.file(bundle.manifest.tokenizer);
    const Json root = Json::parse(parser, file->read(), file->path), model = root["model"];
    require(root, "version", {R"("1.0")"});
    for (const char* key : {"truncation", "padding"}) require(root, key, {"null"});
    require(root, "normalizer", {"null", R"({"type":"NFC"})"});
    require(model, "type", {R"("BPE")"});
    for (const char* key : {"dropout", "unk_token"}) require(model, key, {"null"});
    for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) require(model, key, {"null", R"("")"});
    for (const char* key : {"byte_fallback", "ignore_merges"}) require(model, key, {"null", "false"});

    const int64_t id_count = bundle.manifest.embeddings.shape[0];
    nfc_ = root.spelling("normalizer") != "null";
    read_pre_tokenizer(root["pre_tokenizer"]);
    read_added_tokens(root["added_tokens"], id_count);
    bpe_.emplace(model, id_count);
}

// Any number of Splits, then ByteLevel.
void Tokenizer::read_pre_tokenizer(const Json& json) {
    const auto parts = json.spelling("type") == R"("Sequence")" ? json["pretokenizers"].items() : std::vector{json};
    for (size_t index = 0; index + 1 < parts.size(); ++index) splits_.push_back(read_split(parts[index]));
    require(parts.back(), "type", {R"("ByteLevel")"});
    require(parts.back(), "add_prefix_space", {"false"});
    if (parts.back().spelling("use_regex") != "false") splits_.emplace_back(byte_level_split);
}

void Tokenizer::read_added_tokens(const Json& json, int64_t id_count) {
    for (const Json& token : json.items(true)) {
        for (const char* key : {"single_word", "lstrip", "rstrip"}) require(token, key, {"false"});
        const std::string content = token["content"].text();
        if (content.empty()) token.damaged("an added token must not be empty");
        const auto id = int32_t(token["id"].integer(0, id_count - 1));
        if (token["normalized"].as<bool>("true or false")) {
            after_normalizing_.emplace_back(normalize(content), id);
        } else {
            before_normalizing_.emplace_back(content, id);
        }
    }
    for (AddedTokens* tokens : {&before_normalizing_, &after_normalizing_}) {
        std::ranges::sort(*tokens, std::greater(), [](const auto& token) { return token.first.size(); });
    }
}

std::string Tokenizer::normalize(std::string_view text) const {
    return nfc_ ? tokenizers_nfc(text) : std::string(text);
}

void Tokenizer::encode_plain(std::string_view text, size_t split, std::vector<int32_t>& ids) const {
    if (split == splits_.size()) return bpe_->encode(text, ids);
    for (const std::string& piece : splits_[split].isolate(text)) encode_plain(piece, split + 1, ids);
}

Prompt Tokenizer::operator()(std::string_view text) const {
    const auto characters = count_characters(text);
    if (!characters)
        fail(TSUBU_ERROR_REQUEST, "a prompt holds bytes that are not valid Unicode text; pass it as UTF-8");
    if (*characters > max_characters_) {
        fail(TSUBU_ERROR_REQUEST, "a prompt has ", *characters, " characters, past the limit of ", max_characters_,
             "; shorten it");
    }
    const std::string line = tidy(text);
    std::vector<int32_t> ids;
    extract(line, before_normalizing_, ids, [&](std::string_view raw) {
        extract(normalize(raw), after_normalizing_, ids, [&](std::string_view plain) { encode_plain(plain, 0, ids); });
    });
    const size_t kept = std::min<size_t>(ids.size(), TSUBU_MAX_TOKENS - 1), dropped = ids.size() - kept;
    ids.resize(kept);
    ids.push_back(eos_id_);
    return {line, ids, dropped};
}

}  // namespace tsubu::core
