// Python's side of a prompt follows three versions of Unicode, all older than a current ICU's:
//
//     14   NFC for the model card, in tsubu_runtime/bundle/tokenizer.py
//      9   NFC in the tokenizers library
//     16   classes such as \p{L} in the tokenizers library
//
// Unicode never changes how an assigned character normalises, so hiding later characters gives the older result.
#include "text/unicode.hpp"

#include <unicode/normalizer2.h>
#include <unicode/regex.h>
#include <unicode/uchar.h>
#include <unicode/uniset.h>

#include "error.hpp"

namespace tsubu::core {
namespace {

using icu::UnicodeString;

// Pass it as an ICU call's status; it throws at the end of the statement if the call failed.
struct Checked {
    UErrorCode code = U_ZERO_ERROR;
    operator UErrorCode&() { return code; }
    ~Checked() noexcept(false) {
        if (U_FAILURE(code)) throw std::invalid_argument(concat("ICU reports ", u_errorName(code)));
    }
};

UnicodeString decode(std::string_view text) { return UnicodeString::fromUTF8({text.data(), int32_t(text.size())}); }

std::string encode(const UnicodeString& text) {
    std::string bytes;
    return text.toUTF8String(bytes);
}

UnicodeString nfc(std::string_view text, const icu::UnicodeSet& known) {
    const icu::Normalizer2* latest = icu::Normalizer2::getNFCInstance(Checked());
    UnicodeString composed;
    icu::FilteredNormalizer2(*latest, known).normalize(decode(text), composed, Checked());
    return composed;
}

// Later characters become noncharacters of the same length, which are in no class.
UnicodeString hide_after_16(UnicodeString text) {
    for (int32_t at = 0; at < text.length(); at = text.moveIndex32(at, 1)) {
        const UChar32 character = text.char32At(at);
        UVersionInfo age;
        u_charAge(character, age);
        if (age[0] > 16) text.replace(at, U16_LENGTH(character), UChar32(U_IS_BMP(character) ? 0xFDD0 : 0x10FFFF));
    }
    return text;
}

}  // namespace

std::optional<size_t> count_characters(std::string_view bytes) {
    size_t count = 0;
    for (size_t at = 0; at < bytes.size(); ++count) {
        UChar32 character;
        U8_NEXT(bytes.data(), at, bytes.size(), character);
        if (character < 0) return std::nullopt;
    }
    return count;
}

std::string printable(std::string_view bytes, int limit) {
    UnicodeString text = decode(bytes.substr(0, 4 * size_t(limit)));
    if (text.length() > limit) text = text.tempSubString(0, text.getChar32Start(limit)) + u"...";
    for (int32_t at = 0; at < text.length(); ++at) {
        if (u_isISOControl(text[at])) text.setCharAt(at, u' ');
    }
    return encode(text);
}

std::string to_utf8(char32_t character) { return encode(UnicodeString(UChar32(character))); }

std::string tidy(std::string_view text) {
    static const icu::UnicodeSet known(u"[:age=14.0:]", Checked());
    const UnicodeString composed = nfc(text, known);
    UnicodeString line;
    bool gap = false;
    for (int32_t at = 0; at < composed.length(); ++at) {
        const char16_t unit = composed[at];  // no control or space is outside the BMP
        if (u_isISOControl(unit) && unit != '\r' && unit != '\n' && unit != '\t') continue;
        if (u_isUWhiteSpace(unit)) {
            gap = !line.isEmpty();
        } else {
            if (gap) line.append(u' ');
            line.append(unit);
            gap = false;
        }
    }
    return encode(line);
}

std::string tokenizers_nfc(std::string_view text) {
    static const icu::UnicodeSet known(u"[:age=9.0:]", Checked());
    return encode(nfc(text, known));
}

struct Pattern::Compiled {
    std::unique_ptr<icu::RegexPattern> pattern;

    // The matcher refers to `text`.
    std::unique_ptr<icu::RegexMatcher> over(const UnicodeString& text) const {
        return std::unique_ptr<icu::RegexMatcher>(pattern->matcher(text, Checked()));
    }
};

Pattern::Pattern(std::string_view expression) {
    std::unique_ptr<icu::RegexPattern> pattern(icu::RegexPattern::compile(decode(expression), 0, Checked()));
    compiled_ = std::make_shared<Compiled>(Compiled{std::move(pattern)});
}

bool Pattern::matches(std::string_view text) const {
    const UnicodeString wide = decode(text);
    UErrorCode status = U_ZERO_ERROR;  // a text too long for ICU's stack doesn't match
    return compiled_->over(wide)->matches(status);
}

std::vector<std::string> Pattern::isolate(std::string_view text) const {
    const UnicodeString wide = decode(text), searched = hide_after_16(wide);
    std::vector<std::string> pieces;
    int32_t start = 0;
    const auto cut = [&](int32_t end) {
        if (end > start) pieces.push_back(encode(wide.tempSubStringBetween(start, end)));
        start = end;
    };
    for (const auto matcher = compiled_->over(searched); matcher->find(Checked());) {
        cut(matcher->start(Checked()));
        cut(matcher->end(Checked()));
    }
    cut(wide.length());
    return pieces;
}

}  // namespace tsubu::core
