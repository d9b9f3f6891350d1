#include "bundle/bundle.hpp"

#include "error.hpp"
#include "text/unicode.hpp"

namespace tsubu::core {
namespace {

Tensor read_tensor(const CheckedFile& file, uint64_t offset, Dtype dtype, const Shape& shape) {
    const auto bytes = std::make_shared<std::string>(file.read(offset, item_count(shape) * item_size(dtype)));
    return {dtype, shape, {bytes, bytes->data()}};
}

bool is_absent(const std::filesystem::path& path) {
    std::error_code error;
    return !std::filesystem::exists(path, error) && !error;
}

std::string shell_word(const std::string& text) {
    static const Pattern plain("[A-Za-z0-9_./:+\\-]+");
    if (plain.matches(text)) return text;
    std::string quoted;
    for (const char letter : text) quoted += letter == '\'' ? "'\\''" : std::string(1, letter);
    return '\'' + quoted + '\'';
}

}  // namespace

Tensor TableRows::operator[](int64_t row) const {
    const Shape shape(table.shape.begin() + 1, table.shape.end());
    return read_tensor(*file, table.offset + row * item_count(shape) * item_size(table.dtype), table.dtype, shape);
}

Bundle::Bundle(const std::filesystem::path& path)
    : folder(std::filesystem::absolute(path.empty() ? "." : path)), manifest(read_manifest(folder)) {}

std::shared_ptr<const CheckedFile> Bundle::file(const std::string& name) {
    auto& checked = checked_[name];
    if (!checked) checked = std::make_shared<CheckedFile>(folder / name, listed(name));
    return checked;
}

Tensor Bundle::table(const Table& table) {
    return read_tensor(*file(table.file), table.offset, table.dtype, table.shape);
}

Tensors Bundle::tables(const std::map<std::string, Table>& tables) {
    Tensors found;
    for (const auto& [name, entry] : tables) found[name] = table(entry);
    return found;
}

const File& Bundle::listed(const std::string& name) const {
    if (!manifest.files.contains(name)) fail_bundle(folder.string(), " is damaged: it has no checksum for ", name);
    return manifest.files.at(name);
}

void Bundle::require_present(const std::string& name) const {
    if (!is_absent(folder / name)) return;
    throw AbsentFile(TSUBU_ERROR_BUNDLE,
                     concat((folder / name).string(), " can't be read: it is missing. Copy the bundle ",
                            "again, or choose a back end that it was packed or downloaded for"));
}

const File& Bundle::stage_file(const std::string& name) const {
    if (!manifest.files.contains(name)) require_present(name);
    return listed(name);
}

void Bundle::glance(const Names& files) const {
    for (const std::string& name : files) {
        require_present(name);
        const CheckedFile checked(folder / name, listed(name));
    }
}

StageContents Bundle::read_stage(const Names& files) const {
    const auto read = [&](const std::string& name) {
        require_present(name);
        return read_checked(folder / name, listed(name));
    };
    StageContents contents{read(files.front()), {}};
    for (const std::string& name : std::span(files).subspan(1)) {
        contents.others[(folder / name).lexically_relative((folder / files.front()).parent_path())] = read(name);
    }
    return contents;
}

bool Bundle::has_files(const Target& target) const {
    for (const std::string& stage : manifest.contract.needed_stages) {
        for (const std::string& name : target.stages.at(stage).files) {
            if (is_absent(folder / name)) return false;
        }
    }
    return true;
}

std::string Bundle::build_here(std::string_view backend) const {
    const auto out = concat((folder / "").lexically_normal().parent_path().string(), '-', backend);
    return concat("Rebuild it on this machine with `tsubu-export build --model ", shell_word(manifest.model_option),
                  " --backend ", backend, " --out ", shell_word(out), "` and the other options that made it");
}

}  // namespace tsubu::core
