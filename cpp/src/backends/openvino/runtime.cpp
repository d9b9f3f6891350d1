#include "backends/openvino/runtime.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <vector>

#include "error.hpp"
#include "text/unicode.hpp"

namespace tsubu::core::ov {
namespace {

void* find_function(void* library, const char* name) {
    if (void* function = dlsym(library, name)) return function;
    fail(TSUBU_ERROR_BACKEND, "this OpenVINO lacks ", name, "; install 2026.4 or later, or use the cpu back end");
}

std::atomic<pid_t> started_in = 0;

}  // namespace

Runtime::Runtime() {
    void* library = dlopen("libopenvino_c.so", RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        fail(TSUBU_ERROR_BACKEND, "OpenVINO can't be loaded (", dlerror(),
             "); put it on LD_LIBRARY_PATH, or use the cpu back end");
    }
#define TSUBU_FIND(name, type) name = reinterpret_cast<std::add_pointer_t<type>>(find_function(library, "ov_" #name));
    TSUBU_OPENVINO_FUNCTIONS(TSUBU_FIND)
#undef TSUBU_FIND

    started_in = getpid();
    Version found{};
    check(get_openvino_version(&found), "start");
    const Held<Version> held(&found, version_free);
    build = found.build;
    version = build.substr(0, build.find('-'));
}

const CoreHandle* Runtime::core_with(const Settings& settings) const {
    const std::lock_guard lock(adding_);
    if (cores_.contains(settings)) return cores_.at(settings);
    std::vector<Property> properties;
    for (const auto& [key, value] : settings) properties.push_back({key.c_str(), value.c_str()});
    CoreHandle* core = nullptr;
    check(core_create(&core), "start");
    Held<CoreHandle> held(core, core_free);
    if (!settings.empty()) check(core_set_properties(core, "CPU", properties.size(), properties.data()), "start");
    cores_[settings] = core;
    return held.release();
}

void Runtime::check(Status status, std::string_view doing) const {
    if (status == Status::ok) return;
    // The C interface keeps the words of OpenVINO's own exceptions, but not those of std::bad_alloc.
    if (status == Status::unknown_exception) {
        fail(TSUBU_ERROR_MEMORY, "OpenVINO can't ", doing, " and gives no reason, as when it has too little memory",
             more_memory);
    }
    const Held<const char> message(get_last_err_msg(), free);
    const std::string said = message ? message.get() : "it gave no reason";
    if (tells_of_memory(said)) fail(TSUBU_ERROR_MEMORY, "OpenVINO has too little memory to ", doing, more_memory);
    fail(TSUBU_ERROR_BACKEND, "OpenVINO can't ", doing, ": ", said,
         ". Check the bundle with `tsubu-export verify`, or use the cpu back end");
}

std::string Runtime::processor_property(const char* key) const {
    char* value = nullptr;
    check(core_get_property(core_with({}), "CPU", key, &value), "start");
    return tidy(Held<const char>(value, free).get());
}

// Never destroyed, since a program may keep a pipeline in a static.
const Runtime& runtime() {
    if (started_in && started_in != getpid()) {
        fail(TSUBU_ERROR_BACKEND, "OpenVINO was started before this process forked, and can't run in it", after_fork);
    }
    static const Runtime& loaded = *new Runtime;
    return loaded;
}

}  // namespace tsubu::core::ov
