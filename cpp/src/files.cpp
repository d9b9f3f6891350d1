#include "files.hpp"

#include <fcntl.h>
#include <unistd.h>
#include <xxhash.h>

#include <cinttypes>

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

}  // namespace

std::string checksum(std::string_view bytes) { return hex(XXH3_128bits(bytes.data(), bytes.size())); }

CheckedFile::Descriptor::~Descriptor() { close(number); }

CheckedFile::CheckedFile(const std::filesystem::path& file, const File& expected)
    : path(file), size_(expected.size), file_{open_sized(path, size_)} {
    const std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> whole(XXH3_createState(), XXH3_freeState);
    if (XXH3_128bits_reset(whole.get()) != XXH_OK) throw std::bad_alloc();
    std::string block;
    for (size_t index = 0; index * block_size < size_; ++index) {
        read_block(index, block);
        XXH3_128bits_update(whole.get(), block.data(), block.size());
        block_sums_.push_back(XXH3_64bits(block.data(), block.size()));
    }
    if (hex(XXH3_128bits_digest(whole.get())) != expected.xxh3) {
        fail_bundle(path.string(), " is damaged: its checksum differs from the manifest's");
    }
}

std::string CheckedFile::read(uint64_t offset, size_t length) const {
    std::string bytes, block;
    bytes.reserve(length);
    for (size_t index = offset / block_size; bytes.size() < length; ++index) {
        read_block(index, block);
        if (XXH3_64bits(block.data(), block.size()) != block_sums_.at(index)) {
            fail(TSUBU_ERROR_BUNDLE, path.string(),
                 " has changed since it was opened; open the bundle again once it is whole");
        }
        bytes.append(block, (offset + bytes.size()) % block_size, length - bytes.size());
    }
    return bytes;
}

void CheckedFile::read_block(size_t index, std::string& block) const {
    block.resize(block_size);
    const ssize_t count = TEMP_FAILURE_RETRY(pread(file_.number, block.data(), block_size, off_t(index * block_size)));
    if (count < 0) unreadable(path, {errno, std::generic_category()});
    block.resize(count);
}

}  // namespace tsubu::core
