// Opens a bundle folder, and hands out its files only once their checksums hold.
#pragma once

#include "files.hpp"

namespace tsubu::core {

// A table that stays in its file, and is read a row at a time.
struct TableRows {
    std::shared_ptr<const CheckedFile> file;
    Table table;

    Tensor operator[](int64_t row) const;
};

// Used only while a pipeline opens. Its tables outlive it.
class Bundle {
public:
    explicit Bundle(const std::filesystem::path& path);

    std::shared_ptr<const CheckedFile> file(const std::string& name);
    Tensor table(const Table& table);
    Tensors tables(const std::map<std::string, Table>& tables);
    TableRows rows(const Table& table) { return {file(table.file), table}; }

    // A remedy. It names another folder, since this bundle's engines may serve other machines.
    std::string build_here(std::string_view backend) const;

    const std::filesystem::path folder;
    const Manifest manifest;

private:
    std::map<std::string, std::shared_ptr<const CheckedFile>> checked_;
};

}  // namespace tsubu::core
