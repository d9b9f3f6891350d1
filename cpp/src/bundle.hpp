// Opens a bundle folder, and hands out its files only once their checksums hold.
#pragma once

#include <set>
#include <string_view>

#include "manifest.hpp"

namespace tsubu::core {

std::string checksum(std::string_view bytes);
std::string checksum_file(const std::filesystem::path& path);

// Used only while a pipeline opens. Its tables outlive it.
class Bundle {
public:
    explicit Bundle(const std::filesystem::path& path);

    std::filesystem::path file(const std::string& name);
    std::filesystem::path stage(const Target& target, Stage stage);
    Tensor table(const Table& table);
    Tensors tables(const std::map<std::string, Table>& tables);

    const std::filesystem::path folder;
    const Manifest manifest;

private:
    std::set<std::string> checked_;
    std::map<std::string, std::shared_ptr<const char>> mapped_;
};

// A whole file, read on demand.
std::shared_ptr<const char> map_file(const std::filesystem::path& path, size_t size);

}  // namespace tsubu::core
