#include "backends/openvino/compiler.hpp"

#include <cstdlib>
#include <fstream>

#include "cores.hpp"

namespace tsubu::core::ov {
namespace {

Settings settings_for(size_t threads, size_t lanes) {
    // The graphs carry their own casts. Left to itself, OpenVINO would narrow sines and norms as well.
    Settings settings{{"INFERENCE_PRECISION_HINT", "f32"}, {"PERFORMANCE_HINT", "LATENCY"}};
    settings.insert({"DYNAMIC_QUANTIZATION_GROUP_SIZE", "0"});  // and round the inputs of weights stored in INT8
    if (threads < size_t(allowed_cores())) {  // pinned, all processes with such a limit would crowd on the first cores
        settings.insert({{"INFERENCE_NUM_THREADS", concat(threads)}, {"ENABLE_CPU_PINNING", "NO"}});
    }
    if (lanes > 1) {  // pinned, the lanes of two compiled steps could land on the same cores
        settings.insert({{"NUM_STREAMS", concat(std::min(lanes, threads))},
                         {"ENABLE_CPU_PINNING", "NO"},
                         {"SCHEDULING_CORE_TYPE", "PCORE_ONLY"}});
    }
    return settings;
}

// Machines may share a home folder, and their processors a name.
std::string instruction_sets() {
    std::ifstream processors("/proc/cpuinfo");
    std::string line;
    while (std::getline(processors, line) && !line.starts_with("flags") && !line.starts_with("Features")) {
    }
    for (const char* name : {"OV_CPU_MAX_ISA", "ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA"}) {
        if (const char* limit = std::getenv(name)) line += concat(' ', name, '=', limit);
    }
    return line;
}

}  // namespace

Compiler::Compiler(const Bundle& bundle, const Stage& stage, const Names& files, int threads)
    : stage(stage), threads(threads), bundle_(bundle), files_(files) {}

void Compiler::read_files() {
    if (!contents_ && !model_) contents_ = std::make_shared<StageContents>(bundle_.read_stage(files_));
}

Lanes Compiler::operator()(const Layout& layout, bool keep) {
    if (weights() < cache::least_bytes) return compile(layout, false);
    auto recalled = recall(layout);
    return recalled ? std::move(*recalled) : compile(layout, keep);
}

Lanes Compiler::only(const Layout& layout) {
    Lanes lanes = (*this)(layout);
    auto mapped = model_ && weights() >= cache::least_bytes ? recall(layout) : std::nullopt;
    if (!mapped) return lanes;
    model_.reset();
    contents_.reset();
    return std::move(*mapped);
}

void Compiler::release_pages() const {
    if (latest_) latest_->second.release_pages();
}

uint64_t Compiler::weights() const {
    uint64_t total = 0;
    for (const std::string& name : files_) total += bundle_.stage_file(name).size;
    return total;
}

std::optional<Lanes> Compiler::recall(const Layout& layout) {
    if (!latest_ || latest_->first != layout) {
        const auto found = cache::fetch(key(layout));
        if (!found) return std::nullopt;
        if (!contents_ && !model_) bundle_.glance(files_);
        latest_ = {layout, *found};
    }
    const cache::Entry entry = latest_->second;
    CompiledHandle* compiled = nullptr;
    const Status status = api_.core_import_model(api_.core_with(settings_for(threads, layout.lanes)),
                                                 entry.content.data(), entry.content.size(), "CPU", &compiled);
    entry.release_pages();
    try {
        api_.check(status, "load the " + stage.name);
    } catch (const Failure& failure) {
        if (failure.status == TSUBU_ERROR_MEMORY) throw;
        latest_.reset();  // as when a full disk cut it short, which OpenVINO doesn't report
        return std::nullopt;
    }
    const Held<CompiledHandle> held(compiled, api_.compiled_model_free);
    return Lanes(stage, compiled, layout.lanes, entry.mapping);
}

Lanes Compiler::compile(const Layout& layout, bool keep) {
    if (!model_) {
        read_files();
        model_.emplace(stage, *contents_, (bundle_.folder / files_.front()).string());
        if (api_.copies_weights()) contents_.reset();
    }
    if (!layout.sizes.empty()) model_->fix_axes(layout.sizes);
    CompiledHandle* compiled = nullptr;
    const CoreHandle* core = api_.core_with(settings_for(threads, layout.lanes));
    api_.check(api_.core_compile_model_props(core, model_->handle(), "CPU", 0, nullptr, &compiled),
               "compile the " + stage.name);
    const Held<CompiledHandle> held(compiled, api_.compiled_model_free);
    if (keep) {
        cache::store(key(layout), [&](const std::filesystem::path& draft) {
            return api_.compiled_model_export_model(compiled, draft.c_str()) == Status::ok;
        });
    }
    return Lanes(stage, compiled, layout.lanes, contents_);
}

// All that a compiled graph depends on.
std::string Compiler::key(const Layout& layout) const {
    std::string text = concat("libtsubu, ", api_.build, ", ", api_.processor_property("FULL_DEVICE_NAME"), ", ",
                              instruction_sets(), ", ", threads, " threads, ", layout.lanes, " lanes");
    for (const std::string& name : files_) append(text, bundle_.stage_file(name).xxh3);
    for (const auto& [axis, size] : layout.sizes) append(text, concat(axis, '=', size));
    for (const auto& [name, value] : settings_for(threads, layout.lanes)) append(text, name + '=' + value);
    return text;
}

}  // namespace tsubu::core::ov
