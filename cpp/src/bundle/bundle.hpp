// Opens a bundle folder, and hands out its files only once their checksums hold.
#pragma once

#include "bundle/files.hpp"
#include "error.hpp"

namespace tsubu::core {

// A table that stays in its file, and is read a row at a time.
struct TableRows {
    std::shared_ptr<const CheckedFile> file;
    Table table;

    Tensor operator[](int64_t row) const;
};

// A stage's file isn't here, which need not stop another target.
struct AbsentFile : Failure {
    using Failure::Failure;
};

// A stage's graph or engine, and the files that it refers to, by their paths from its folder.
struct StageContents {
    Contents main;
    std::map<std::string, Contents> others;
};

class Bundle {
public:
    explicit Bundle(const std::filesystem::path& path);

    std::shared_ptr<const CheckedFile> file(const std::string& name);
    Tensor table(const Table& table);
    Tensors tables(const std::map<std::string, Table>& tables);
    TableRows rows(const Table& table) { return {file(table.file), table}; }

    // Those that nothing else holds, so that a deleted bundle gives its space back.
    void close_files() { checked_.clear(); }

    // Several threads may call these three at once.
    const File& stage_file(const std::string& name) const;
    StageContents read_stage(const Names& files) const;
    // Finds damage in files whose contents aren't needed, mostly without reading them.
    void glance(const Names& files) const;

    // Whether its needed stages are here. A bundle that was packed or downloaded for another machine may lack them.
    bool has_files(const Target& target) const;

    // A remedy. It names another folder, since this bundle's engines may serve other machines.
    std::string build_here(std::string_view backend) const;

    const std::filesystem::path folder;
    const Manifest manifest;

private:
    const File& listed(const std::string& name) const;
    void require_present(const std::string& name) const;

    std::map<std::string, std::shared_ptr<const CheckedFile>> checked_;
};

}  // namespace tsubu::core
