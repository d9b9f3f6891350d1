#include "bundle/files.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include <cinttypes>
#include <ctime>
#include <fstream>

#include "cache.hpp"
#include "error.hpp"

namespace tsubu::core {
namespace {

constexpr size_t block_size = 1 << 16;

std::string hex(XXH128_hash_t hash) {
    char digits[33];
    std::snprintf(digits, sizeof digits, "%016" PRIx64 "%016" PRIx64, hash.high64, hash.low64);
    return digits;
}

[[noreturn]] void unreadable(const std::filesystem::path& path, std::error_code error) {
    const std::string cause = concat(path.string(), " can't be read (", error.message(), ")");
    if (error == std::errc::too_many_files_open) {
        fail(TSUBU_ERROR_BUNDLE, cause, "; raise the limit that `ulimit -n` shows");
    }
    fail_bundle(cause);
}

int open_sized(const std::filesystem::path& path, size_t expected) {
    std::error_code error;
    const auto size = std::filesystem::file_size(path, error);
    if (error) unreadable(path, error);
    if (size != expected) fail_bundle(path.string(), " is damaged: it has ", size, " bytes, not ", expected);
    const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) unreadable(path, {errno, std::generic_category()});
    return descriptor;
}

// The bytes read, which are fewer only at the file's end.
std::string_view read_block(const Descriptor& file, const std::filesystem::path& path, size_t offset,
                            std::span<char> to) {
    const ssize_t count = TEMP_FAILURE_RETRY(pread(file.number, to.data(), to.size(), off_t(offset)));
    if (count < 0) unreadable(path, {errno, std::generic_category()});
    return {to.data(), size_t(count)};
}

// What any write changes. Empty for a file so new that a write within the file system's tick would leave it as it is.
std::string settled_stamp(const Descriptor& file) {
    constexpr time_t tick_seconds = 2;
    struct stat status{};
    if (fstat(file.number, &status) || std::time(nullptr) - status.st_ctime <= tick_seconds) return "";
    return concat(status.st_dev, ' ', status.st_ino, ' ', status.st_size, ' ', status.st_mtime, '.',
                  status.st_mtim.tv_nsec, ' ', status.st_ctime, '.', status.st_ctim.tv_nsec);
}

class RunningChecksum {
public:
    RunningChecksum() {
        if (XXH3_128bits_reset(state_.get()) != XXH_OK) throw std::bad_alloc();
    }

    void add(std::string_view bytes) { XXH3_128bits_update(state_.get(), bytes.data(), bytes.size()); }

    void require(const File& expected, const std::filesystem::path& path) const {
        if (hex(XXH3_128bits_digest(state_.get())) != expected.xxh3) {
            fail_bundle(path.string(), " is damaged: its checksum differs from the manifest's");
        }
    }

private:
    const std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state_{XXH3_createState(), XXH3_freeState};
};

}  // namespace

std::string checksum(std::string_view bytes) { return hex(XXH3_128bits(bytes.data(), bytes.size())); }

Descriptor::~Descriptor() {
    if (number >= 0) close(number);
}

Contents read_checked(const std::filesystem::path& path, const File& expected) {
    const Descriptor file{open_sized(path, expected.size)};
    const Contents contents{std::static_pointer_cast<char>(allocate(expected.size)), expected.size};
    RunningChecksum whole;
    for (size_t offset = 0; offset < contents.size; offset += block_size) {  // each is summed while it is in the cache
        const std::span block(contents.data.get() + offset, std::min(block_size, contents.size - offset));
        whole.add(read_block(file, path, offset, block));
    }
    whole.require(expected, path);
    return contents;
}

CheckedFile::CheckedFile(const std::filesystem::path& file, const File& expected)
    : path(file), size_(expected.size), file_{open_sized(path, size_)} {
    const std::string stamp = size_ < cache::least_bytes ? "" : settled_stamp(file_);
    if (stamp.empty()) {
        sum_blocks(expected);
        return;
    }
    cache_key_ = concat("libtsubu, blocks of ", block_size, ", ", stamp, ", ", expected.xxh3);
    if (const auto known = cache::fetch(cache_key_)) {
        block_sums_.resize(known->content.size() / sizeof(uint64_t));
        std::memcpy(block_sums_.data(), known->content.data(), block_sums_.size() * sizeof(uint64_t));
        return;
    }
    sum_blocks(expected);
    cache::store(cache_key_, [&](const std::filesystem::path& draft) {
        const std::string_view sums(reinterpret_cast<const char*>(block_sums_.data()),
                                    block_sums_.size() * sizeof(uint64_t));
        return bool(std::ofstream(draft, std::ios::binary) << sums << std::flush);
    });
}

void CheckedFile::sum_blocks(const File& expected) {
    RunningChecksum whole;
    std::vector<char> buffer(block_size);
    for (size_t offset = 0; offset < size_; offset += block_size) {
        const std::string_view block = read_block(file_, path, offset, buffer);
        whole.add(block);
        block_sums_.push_back(XXH3_64bits(block.data(), block.size()));
    }
    whole.require(expected, path);
}

std::string CheckedFile::read(uint64_t offset, size_t length) const {
    std::string bytes;
    bytes.reserve(length);
    std::vector<char> buffer(block_size);
    for (size_t index = offset / block_size; bytes.size() < length; ++index) {
        const std::string_view block = read_block(file_, path, index * block_size, buffer);
        if (XXH3_64bits(block.data(), block.size()) != block_sums_.at(index)) {
            if (!cache_key_.empty()) cache::forget(cache_key_);  // a disk can rot without a new stamp
            fail(TSUBU_ERROR_BUNDLE, path.string(),
                 " has changed since it was opened; open the bundle again once it is whole");
        }
        bytes.append(block, (offset + bytes.size()) % block_size, length - bytes.size());
    }
    return bytes;
}

}  // namespace tsubu::core
