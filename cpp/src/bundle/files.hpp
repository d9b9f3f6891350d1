// A bundle's files, which someone may overwrite, cut short or delete at any time. So none is mapped into memory or
// given to a library by its name, and what is read after the checksum was taken is checked again.
#pragma once

#include <string_view>

#include "bundle/manifest.hpp"

namespace tsubu::core {

std::string checksum(std::string_view bytes);

struct Descriptor {
    int number;
    ~Descriptor();
};

struct Contents {
    std::shared_ptr<char> data;
    size_t size;
};

// A whole file, read once, whose checksum held.
Contents read_checked(const std::filesystem::path& path, const File& expected);

// A file whose checksum held, to be read in parts. It stays open, so it outlives a deletion or a rebuild. A large one
// that nobody has written to since an earlier process checked it is not read through again.
class CheckedFile {
public:
    CheckedFile(const std::filesystem::path& path, const File& expected);
    CheckedFile(const CheckedFile&) = delete;

    // Exactly the bytes that were checked.
    std::string read(uint64_t offset, size_t length) const;
    std::string read() const { return read(0, size_); }

    const std::filesystem::path path;

private:
    void sum_blocks(const File& expected);

    const size_t size_;
    const Descriptor file_;
    std::string cache_key_;
    std::vector<uint64_t> block_sums_;
};

}  // namespace tsubu::core
