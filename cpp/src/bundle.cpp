#include "bundle.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>
#include <xxhash.h>

#include <cinttypes>
#include <fstream>

#include "error.hpp"

namespace tsubu::core {
namespace {

std::string hex(XXH128_hash_t hash) {
    char digits[33];
    std::snprintf(digits, sizeof digits, "%016" PRIx64 "%016" PRIx64, hash.high64, hash.low64);
    return digits;
}

[[noreturn]] void unreadable(const std::filesystem::path& path, std::error_code error) {
    fail_bundle(path.string(), " can't be read (", error.message(), ")");
}

}  // namespace

std::string checksum(std::string_view bytes) { return hex(XXH3_128bits(bytes.data(), bytes.size())); }

// Reads in blocks: through a mapping, the whole embedding table would become resident.
std::string checksum_file(const std::filesystem::path& path) {
    const std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state(XXH3_createState(), XXH3_freeState);
    if (XXH3_128bits_reset(state.get()) != XXH_OK) throw std::bad_alloc();
    std::vector<char> block(1 << 18);
    std::ifstream stream(path, std::ios::binary);
    while (stream) XXH3_128bits_update(state.get(), block.data(), stream.read(block.data(), block.size()).gcount());
    if (!stream.eof()) unreadable(path, {errno, std::generic_category()});
    return hex(XXH3_128bits_digest(state.get()));
}

std::shared_ptr<const char> map_file(const std::filesystem::path& path, size_t size) {
    const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    void* start = descriptor < 0 ? MAP_FAILED : mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    const std::error_code error(errno, std::generic_category());
    if (descriptor >= 0) close(descriptor);
    if (start == MAP_FAILED) unreadable(path, error);
    return {static_cast<const char*>(start), [start, size](const char*) { munmap(start, size); }};
}

Bundle::Bundle(const std::filesystem::path& path)
    : folder(std::filesystem::absolute(path.empty() ? "." : path)), manifest(read_manifest(folder)) {}

std::filesystem::path Bundle::file(const std::string& name) {
    const auto path = folder / name;
    if (checked_.contains(name)) return path;
    const File& expected = manifest.files.at(name);
    std::error_code error;
    const auto size = std::filesystem::file_size(path, error);
    if (error) unreadable(path, error);
    if (size != expected.size) fail_bundle(path.string(), " is damaged: it has ", size, " bytes, not ", expected.size);
    if (checksum_file(path) != expected.xxh3) {
        fail_bundle(path.string(), " is damaged: its checksum differs from the manifest's");
    }
    checked_.insert(name);
    return path;
}

std::filesystem::path Bundle::stage(const Target& target, Stage stage) {
    for (const auto& name : target.stages[stage]) file(name);
    return folder / target.stages[stage].front();
}

Tensor Bundle::table(const Table& table) {
    auto& whole = mapped_[table.file];
    if (!whole) whole = map_file(file(table.file), manifest.files.at(table.file).size);
    return {table.dtype, table.shape, {whole, whole.get() + table.offset}};
}

Tensors Bundle::tables(const std::map<std::string, Table>& tables) {
    Tensors found;
    for (const auto& [name, entry] : tables) found[name] = table(entry);
    return found;
}

}  // namespace tsubu::core
