// Results of slow work, kept in the user's cache folder for later processes. Any of it may be deleted at any time.
// The Python runtime keeps its own entries in the same folder, under the same limit.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>

namespace tsubu::core::cache {

// Work on a smaller file is as quickly done again.
inline constexpr uint64_t least_bytes = 1 << 24;

// tsubu's folder in the user's cache, or an empty path if there is none.
std::filesystem::path root();

// An entry is only ever replaced or deleted, never written in place, so unlike a bundle's file it is safe to map.
struct Entry {
    std::shared_ptr<char> mapping;
    std::string_view content;

    // They come back from the file if they are read again.
    void release_pages() const;
};

// What was stored under an equal key, unless it is absent or damaged.
std::optional<Entry> fetch(const std::string& key);

// `write` fills the file that it is given, and says whether it could. With no writable cache or no room, nothing is
// kept, and the next process does the work again.
void store(const std::string& key, const std::function<bool(const std::filesystem::path&)>& write);

void forget(const std::string& key);

}  // namespace tsubu::core::cache
