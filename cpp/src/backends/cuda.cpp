// ONNX Runtime's CUDA provider. It runs on our stream and we record the graphs: its own belong to the thread that
// made them, and end every replay by waiting for the GPU.
#include <algorithm>

#include "gpu.hpp"
#include "session.hpp"

namespace tsubu::core {
namespace {

constexpr auto provider_name = "CUDAExecutionProvider";
// ONNX Runtime leaves these to the CPU when they work on a tensor's shape. The step has no such work.
constexpr std::array shape_arithmetic{"Add", "Concat", "Div", "Gather", "Mul", "Slice", "Squeeze", "Sub", "Unsqueeze"};

// Where it lacks a CUDA kernel, ONNX Runtime carries on with the CPU, and a graph would not replay that node.
void require_on_gpu(const Session& loaded, Stage stage) {
    for (const auto& part : loaded.session.GetEpGraphAssignmentInfo()) {
        if (part.GetEpName() == provider_name) continue;
        for (const auto& node : part.GetNodes()) {
            if (stage != step && std::ranges::count(shape_arithmetic, node.GetOperatorType())) continue;
            fail(TSUBU_ERROR_BACKEND, "ONNX Runtime would run the ", stage_names[stage], "'s ", node.GetOperatorType(),
                 " on the CPU; use a CUDA build of 1.32 or later");
        }
    }
}

class Sessions final : public Library {
public:
    Sessions(Bundle& bundle, const Target& target, int gpu, cudaStream_t stream)
        : memory_("Cuda", OrtDeviceAllocator, gpu, OrtMemTypeDefault) {
        queued_.AddConfigEntry("disable_synchronize_execution_providers", "1");
        releasing_.AddConfigEntry("memory.enable_memory_arena_shrinkage", concat("gpu:", gpu).c_str());
        Ort::CUDAProviderOptions provider;
        provider.Update({{"device_id", concat(gpu)},
                         {"use_tf32", "0"},
                         {"arena_extend_strategy", "kSameAsRequested"},
                         {"cudnn_conv_algo_search", "HEURISTIC"}});  // a timed search may differ in each process
        // Plain products: the fused FP32 attention kernel is made of TF32 ones.
        if (target.precision == "fp32") provider.Update({{"sdpa_kernel", "16"}});
        provider.UpdateWithValue("user_compute_stream", stream);
        for (const Stage stage : {encoder, conditioner, step, decoder}) {
            Ort::SessionOptions options = session_options(1);
            options.AddConfigEntry("session.use_device_allocator_for_initializers", "1");
            // This rewrite swallows the cast in front of a norm, and leaves a mix of types that has no BF16 kernel.
            options.AddConfigEntry("optimization.disable_specified_optimizers", "SimplifiedLayerNormFusion");
            options.AddConfigEntry("session.record_ep_graph_assignment_info", "1");
            options.AppendExecutionProvider_CUDA_V2(*provider);
            sessions_.push_back(open_session(bundle, target.stages[stage], std::move(options)));
            require_on_gpu(sessions_.back(), stage);
        }
    }

    // A session's arena keeps a block for every size that it has met, so a new shape empties it afterwards.
    std::optional<Tensors> run_itself(Stage stage, const Tensors& inputs) override {
        std::vector<Shape> shapes;
        for (const auto& [name, tensor] : inputs) shapes.push_back(tensor.shape);
        std::swap(shapes, shapes_[stage]);
        const bool changed = !shapes.empty() && shapes != shapes_[stage];
        return changed ? sessions_[stage].run(inputs, releasing_) : sessions_[stage].run(inputs);
    }

    // The step's activations lie in its session's arena, which is never emptied and serves only this stream.
    Call prepare(Stage stage, const Tensors& inputs) override {
        Session& step = sessions_[stage];
        Tensors outputs;
        for (const std::string& name : step.outputs) outputs[name] = inputs.at("state");
        return {outputs, 0, [this, &step, inputs, outputs](const Addresses& addresses) {
                    attempt("run " + step.name, [&] {
                        Ort::IoBinding binding(step.session);
                        for (const auto& [name, form] : inputs) {
                            binding.BindInput(name.c_str(), view(memory_, form, addresses.at(name)));
                        }
                        for (const auto& [name, form] : outputs) {
                            binding.BindOutput(name.c_str(), view(memory_, form, addresses.at(name)));
                        }
                        step.session.Run(queued_, binding);
                    });
                }};
    }

private:
    Ort::MemoryInfo memory_;
    Ort::RunOptions queued_, releasing_;
    std::vector<Session> sessions_;
    std::map<Stage, std::vector<Shape>> shapes_;
};

}  // namespace

std::unique_ptr<Backend> open_cuda(Bundle& bundle, std::span<const Target> built, const tsubu_options& options) {
    const Card card = find_card(options.gpu);
    const std::string library = load_onnxruntime();
    if (!std::ranges::count(Ort::GetAvailableProviders(), provider_name)) {
        fail(TSUBU_ERROR_BACKEND, "this ", library, " is the CPU's; put a CUDA build of it on LD_LIBRARY_PATH");
    }
    const auto target = std::ranges::find_if(
        built, [&](const Target& entry) { return entry.precision != "bf16" || card.capability >= 80; });
    if (target == built.end()) {
        fail(TSUBU_ERROR_BACKEND, "the graphs are bf16, which ", card.name, " lacks. ", bundle.build_here("cuda"));
    }
    return open_gpu(card, library, target->precision, [&](cudaStream_t stream) {
        return attempt("start on the GPU",
                       [&] { return std::make_unique<Sessions>(bundle, *target, card.index, stream); });
    });
}

}  // namespace tsubu::core
