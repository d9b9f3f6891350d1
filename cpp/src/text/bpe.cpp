#include "text/bpe.hpp"

#include <algorithm>
#include <memory_resource>
#include <queue>
#include <unordered_map>

#include "bundle/json.hpp"
#include "text/unicode.hpp"

namespace tsubu::core {
namespace {

uint64_t pair_of(int32_t left, int32_t right) { return uint64_t(left) << 32 | uint32_t(right); }

// A merge is written ["a", "b"], or "a b" in older files.
bool read_merge(simdjson::dom::element merge, std::string_view& left, std::string_view& right) {
    if (std::string_view line; !merge.get(line)) {
        const size_t space = line.find(' ');
        left = line.substr(0, space);
        right = line.substr(space + 1);
        return space != line.npos;
    }
    return !merge.at(0).get(left) && !merge.at(1).get(right) && merge.at(2).error();
}

}  // namespace

Bpe::Bpe(const Json& model, int64_t id_count) {
    const Json vocab = model["vocab"], merges = model["merges"];
    std::pmr::monotonic_buffer_resource arena;
    std::pmr::unordered_map<std::string_view, int32_t> ids(2 * vocab.object().size(), &arena);
    for (const auto [token, value] : vocab.object()) {
        int64_t id = 0;
        if (value.get(id) || id < 0 || id >= id_count) vocab.damaged("an id has no row in the embedding table");
        ids[token] = int32_t(id);
    }
    const auto id_of = [&](std::string_view token) {
        const auto found = ids.find(token);
        return found == ids.end() ? -1 : found->second;
    };

    // A vocabulary spells a visible Latin-1 byte as itself, and the others as U+0100 onwards.
    for (char32_t byte = 0, spare = 0x100; byte < 256; ++byte) {
        const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
        byte_ids_[byte] = id_of(to_utf8(visible ? byte : spare++));
    }

    std::string joined;
    for (const auto merge : merges.array()) {
        std::string_view left, right;
        if (!read_merge(merge, left, right)) merges.damaged("a merge is not a pair of tokens");
        const int32_t first = id_of(left), second = id_of(right), id = id_of(joined.assign(left).append(right));
        if (std::min({first, second, id}) < 0) merges.damaged("a merge has a token that the vocabulary lacks");
        merges_.push_back({pair_of(first, second), int32_t(merges_.size()), id});
    }
    // Of a pair that is listed twice, the later rank counts.
    std::ranges::sort(merges_, [](Merge a, Merge b) { return a.pair != b.pair ? a.pair < b.pair : a.rank > b.rank; });
}

const Bpe::Merge* Bpe::find(int32_t left, int32_t right) const {
    const auto found = std::ranges::lower_bound(merges_, pair_of(left, right), {}, &Merge::pair);
    return found != merges_.end() && found->pair == pair_of(left, right) ? &*found : nullptr;
}

// A linked list of symbols and a heap of candidate merges: n log n in the word's length.
void Bpe::encode(std::string_view word, std::vector<int32_t>& ids) const {
    struct Symbol {
        int32_t id;  // -1 once merged into its left neighbour
        int32_t previous, next;
    };
    std::vector<Symbol> symbols;
    for (const unsigned char byte : word) {
        const auto at = int32_t(symbols.size());
        if (byte_ids_[byte] >= 0) symbols.push_back({byte_ids_[byte], at - 1, at + 1});
    }
    const auto end = int32_t(symbols.size());
    const auto merge_at = [&](int32_t at) {
        const bool paired = at >= 0 && symbols[at].id >= 0 && symbols[at].next < end;
        return paired ? find(symbols[at].id, symbols[symbols[at].next].id) : nullptr;
    };

    using Candidate = std::pair<int32_t, int32_t>;  // rank, position
    std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
    const auto offer = [&](int32_t at) {
        if (const Merge* merge = merge_at(at)) candidates.emplace(merge->rank, at);
    };
    for (int32_t at = 0; at < end; ++at) offer(at);
    while (!candidates.empty()) {
        const auto [rank, at] = candidates.top();
        candidates.pop();
        const Merge* merge = merge_at(at);
        if (!merge || merge->rank != rank) continue;  // a neighbour has changed since
        Symbol &left = symbols[at], &right = symbols[left.next];
        left.id = merge->id;
        left.next = right.next;
        right.id = -1;
        if (left.next < end) symbols[left.next].previous = at;
        offer(left.previous);
        offer(at);
    }
    for (int32_t at = 0; at < end; at = symbols[at].next) ids.push_back(symbols[at].id);
}

}  // namespace tsubu::core
