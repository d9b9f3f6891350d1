// ONNX Runtime on the processor, in plain FP32.
#include <sys/utsname.h>

#include "cores.hpp"
#include "session.hpp"

namespace tsubu::core {
namespace {

class Cpu final : public Backend {
public:
    Cpu(Bundle& bundle, const Target& target, int threads) {
        utsname system{};
        uname(&system);
        library = load_onnxruntime();
        precision = target.precision;
        device = concat(system.machine, " CPU");
        for (const Stage stage : {encoder, conditioner, step, decoder}) {
            sessions_.push_back(open_session(bundle, target.stages[stage], session_options(threads)));
        }
    }

    // With no arena, the decoder spends much of its time on page faults. Emptied after the run, it holds no memory.
    Tensors run(Stage stage, const Tensors& inputs) override {
        Ort::RunOptions options;
        if (stage != step) options.AddConfigEntry("memory.enable_memory_arena_shrinkage", "cpu:0");
        return sessions_[stage].run(inputs, options);
    }

    Tensor sample(Tensors inputs, const Schedule& schedule) override {
        for (int64_t index = 0; index < schedule.evaluations(); ++index) {
            inputs["time"] = schedule.timeline[index];
            inputs["coefficients"] = schedule.coefficients[index];
            Tensors outputs = run(step, inputs);
            inputs["state"] = outputs["next_state"];
            inputs["previous"] = outputs["velocity"];
            if (schedule.after) schedule.after(index);
        }
        return inputs["state"];
    }

private:
    std::vector<Session> sessions_;
};

}  // namespace

std::unique_ptr<Backend> open_cpu(Bundle& bundle, std::span<const Target> built, const tsubu_options& options) {
    const int cores = usable_cores();
    return std::make_unique<Cpu>(bundle, built.front(), options.threads ? std::min(options.threads, cores) : cores);
}

}  // namespace tsubu::core
