// ONNX Runtime sessions, for the `cpu` and `cuda` back ends.
#pragma once

#define ORT_API_MANUAL_INIT
#include <onnxruntime_cxx_api.h>

#include "backends/backend.hpp"
#include "error.hpp"

namespace tsubu::core {

// Loads ONNX Runtime with its telemetry off, and gives its name and version. Call it before anything of `Ort`.
std::string load_onnxruntime();

Ort::SessionOptions session_options(int threads);

// A view of `data`, which lies in `memory` and has the type and shape of `like`.
Ort::Value view(const Ort::MemoryInfo& memory, const Tensor& like, const void* data);

[[noreturn]] void fail_onnxruntime(std::string_view doing, std::string_view said);

// Turns ONNX Runtime's exceptions into ours.
auto attempt(std::string_view doing, const auto& work) {
    try {
        return work();
    } catch (const Ort::Exception& error) {
        fail_onnxruntime(doing, error.what());
    }
}

struct Session {
    // From host memory to host memory.
    Tensors run(const Tensors& inputs, const Ort::RunOptions& options = Ort::RunOptions(nullptr));

    std::string name;
    Ort::Session session;
    std::vector<std::string> outputs = session.GetOutputNames();
};

// `files` are a graph and its weights.
Session open_session(const Bundle& bundle, const Names& files, Ort::SessionOptions options);

}  // namespace tsubu::core
