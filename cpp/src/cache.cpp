#include "cache.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "bundle/files.hpp"
#include "error.hpp"

namespace tsubu::core::cache {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t most_bytes = uint64_t{4} << 30;  // past this, the entries that were used longest ago go
constexpr size_t seal_size = 32;

fs::path entry_path(const std::string& key) { return root().empty() ? "" : root() / "loading" / checksum(key); }

// It ends the entry's file.
std::string seal(const std::string& key, std::string_view content) { return checksum(key + checksum(content)); }

std::optional<Entry> map_file(const fs::path& path) {
    const Descriptor file{open(path.c_str(), O_RDONLY | O_CLOEXEC)};
    struct stat status{};
    if (file.number < 0 || fstat(file.number, &status)) return std::nullopt;
    const auto size = size_t(status.st_size);
    void* address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE | MAP_POPULATE, file.number, 0);
    if (address == MAP_FAILED) return std::nullopt;
    const std::shared_ptr<char> mapping(static_cast<char*>(address), [size](char* start) { munmap(start, size); });
    return Entry{mapping, {mapping.get(), size}};
}

bool append_seal(const fs::path& draft, const std::string& key) {
    const auto written = map_file(draft);
    return written && std::ofstream(draft, std::ios::binary | std::ios::app)
                          << seal(key, written->content) << std::flush;
}

void trim(const fs::path& folder) {
    std::error_code error;
    std::vector<std::pair<fs::file_time_type, fs::path>> entries;
    for (fs::directory_iterator entry(folder, error); !error && entry != end(entry); entry.increment(error)) {
        entries.emplace_back(entry->last_write_time(error), entry->path());
    }
    std::ranges::sort(entries, std::greater());
    uint64_t total = 0;
    for (const auto& [used, path] : entries) {
        const uint64_t size = fs::file_size(path, error);
        if (!error && (total += size) > most_bytes) fs::remove(path, error);
    }
}

}  // namespace

fs::path root() {
    const char *cache = std::getenv("XDG_CACHE_HOME"), *home = std::getenv("HOME");
    const fs::path folder = cache && *cache ? cache : home ? concat(home, "/.cache") : "";
    return folder.is_absolute() ? folder / "tsubu" : fs::path();
}

void Entry::release_pages() const { madvise(mapping.get(), content.size(), MADV_DONTNEED); }

std::optional<Entry> fetch(const std::string& key) {
    const fs::path path = entry_path(key);
    auto entry = map_file(path);
    if (!entry || entry->content.size() < seal_size) return std::nullopt;
    const std::string_view stored = entry->content.substr(entry->content.size() - seal_size);
    entry->content.remove_suffix(seal_size);
    if (seal(key, entry->content) != stored) return std::nullopt;
    utimensat(AT_FDCWD, path.c_str(), nullptr, 0);
    return entry;
}

void store(const std::string& key, const std::function<bool(const fs::path&)>& write) {
    const fs::path path = entry_path(key);
    rlimit file_size{};
    getrlimit(RLIMIT_FSIZE, &file_size);
    if (path.empty() || file_size.rlim_cur < most_bytes) return;  // a write past that limit would end the process
    std::error_code error;
    fs::create_directories(path.parent_path(), error);
    std::string draft = path.string() + "-XXXXXX";
    if (const Descriptor made{mkostemp(draft.data(), O_CLOEXEC)}; made.number < 0) return;
    if (write(draft) && append_seal(draft, key)) fs::rename(draft, path, error);
    fs::remove(draft, error);
    trim(path.parent_path());
}

void forget(const std::string& key) {
    std::error_code ignored;
    fs::remove(entry_path(key), ignored);
}

}  // namespace tsubu::core::cache
