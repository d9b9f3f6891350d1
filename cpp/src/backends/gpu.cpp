// All stages and shapes take turns in one block of memory, which grows to the largest need so far. A call uploads all
// of its inputs, so nothing in the block has to survive between calls, and a graph holds only addresses.
#include "gpu.hpp"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>

#include "error.hpp"

namespace tsubu::core {
namespace {

constexpr size_t cached_shapes = 16, alignment = 512;
// Evaluations queued past the one that progress waits for. They keep the GPU busy, and a cancel waits for them.
constexpr int64_t ahead = 3;
constexpr std::array feedback{std::pair{"state", "next_state"}, std::pair{"previous", "velocity"}};

// Loading and freeing wait for the whole GPU, which CUDA forbids while another pipeline records a graph.
std::mutex whole_gpu;

void check(cudaError_t status) {
    if (status == cudaSuccess) return;
    cudaGetLastError();  // or a later call would be blamed for it
    fail(TSUBU_ERROR_BACKEND, "CUDA reports: ", cudaGetErrorString(status), "; ",
         status == cudaErrorMemoryAllocation ? "free some GPU memory, or rebuild with a smaller --max-batch"
                                             : "check the GPU and its driver with nvidia-smi, or use the cpu back end");
}

template <class Handle, auto destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, std::integral_constant<decltype(destroy), destroy>>;

bool same_form(const Tensors::value_type& a, const Tensors::value_type& b) {
    return a.first == b.first && a.second.dtype == b.second.dtype && a.second.shape == b.second.shape;
}

// ONNX Runtime frees a kernel's staging buffer in a call back to the host, and a replay would free it again.
bool replayable(cudaGraph_t graph) {
    size_t count = 0;
    if (cudaGraphGetNodes(graph, nullptr, &count) != cudaSuccess) return false;
    std::vector<cudaGraphNode_t> nodes(count);
    if (cudaGraphGetNodes(graph, nodes.data(), &count) != cudaSuccess) return false;
    return std::ranges::all_of(nodes, [](cudaGraphNode_t node) {
        cudaGraphNodeType type;
        return cudaGraphNodeGetType(node, &type) == cudaSuccess && type != cudaGraphNodeTypeHost;
    });
}

class Gpu final : public Backend {
public:
    Gpu(int index, const std::function<std::unique_ptr<Library>(cudaStream_t)>& load) : index_(index) {
        const std::lock_guard lock(whole_gpu);
        check(cudaSetDevice(index_));
        cudaStream_t stream;
        check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
        stream_.reset(stream);
        for (auto& mark : marks_) {
            cudaEvent_t event;
            check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
            mark.reset(event);
        }
        library_ = load(stream);
    }

    // Ignores failures: after a fault on the GPU, every call repeats the error that was already reported.
    ~Gpu() override {
        const std::lock_guard lock(whole_gpu);
        cudaSetDevice(index_);
        cudaStreamSynchronize(stream_.get());
        steps_.clear();
        library_.reset();
        block_.reset();
    }

    Tensors run(Stage stage, const Tensors& inputs) override {
        begin();
        if (stage == step) {  // through its graph, so that the probes check what sampling runs
            Step& started = start_step(inputs, {});
            evaluate(started);
            return download(started.call.outputs);
        }
        if (auto outputs = library_->run_itself(stage, inputs)) return *outputs;
        const Call call = library_->prepare(stage, inputs);
        place(call, inputs, {});
        call.enqueue(addresses_);
        return download(call.outputs);
    }

    Tensor sample(Tensors inputs, const Schedule& schedule) override {
        begin();
        const Tensors tables{{"time", schedule.timeline}, {"coefficients", schedule.coefficients}};
        for (const auto& [input, table] : tables) inputs[input] = table[0];
        Step& started = start_step(inputs, tables);
        for (int64_t index = 0; index < schedule.evaluations() + ahead; ++index) {
            if (index < schedule.evaluations()) {
                for (const auto& [input, table] : tables) {
                    const size_t row = inputs[input].bytes();
                    copy(addresses_.at(input), static_cast<char*>(addresses_.at("all " + input)) + index * row, row);
                }
                evaluate(started);
                if (schedule.after) check(cudaEventRecord(mark(index), stream_.get()));
            }
            if (schedule.after && index >= ahead) {
                check(cudaEventSynchronize(mark(index - ahead)));
                schedule.after(index - ahead);
                check(cudaSetDevice(index_));  // the callback may have used another GPU
            }
        }
        return download({{"state", inputs["state"]}}).at("state");
    }

private:
    struct Step {
        Tensors inputs;  // with no data
        Call call;
        Owned<cudaGraphExec_t, &cudaGraphExecDestroy> graph = nullptr;
        bool tried = false;
    };

    cudaEvent_t mark(int64_t index) const { return marks_[index % marks_.size()].get(); }
    void wait() { check(cudaStreamSynchronize(stream_.get())); }

    // A cancelled call leaves work queued, which may use what this one is about to free.
    void begin() {
        check(cudaSetDevice(index_));
        wait();
    }

    void copy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind = cudaMemcpyDeviceToDevice) {
        check(cudaMemcpyAsync(to, from, bytes, kind, stream_.get()));
    }

    Tensors download(Tensors forms) {
        for (auto& [output, tensor] : forms) {
            const std::shared_ptr<void> data(operator new(tensor.bytes()), [](void* bytes) { operator delete(bytes); });
            copy(data.get(), addresses_.at(output), tensor.bytes(), cudaMemcpyDeviceToHost);
            tensor.data = data;
        }
        wait();
        return forms;
    }

    // Uploads the inputs. The tables come last, so that their length moves nothing that a graph points to.
    void place(const Call& call, const Tensors& inputs, const Tensors& tables) {
        std::map<std::string, size_t> offsets;
        size_t end = 0;
        const auto reserve = [&](const std::string& part, size_t bytes) {
            if (!offsets.emplace(part, end).second)
                fail_bundle("the bundle is damaged: a stage has two tensors named ", part);
            end += (bytes + alignment - 1) / alignment * alignment;
        };
        for (const auto& [input, tensor] : inputs) reserve(input, tensor.bytes());
        for (const auto& [output, tensor] : call.outputs) reserve(output, tensor.bytes());
        reserve("scratch", call.scratch);
        for (const auto& [input, table] : tables) reserve("all " + input, table.bytes());
        if (end > block_size_) grow(end);

        addresses_.clear();
        for (const auto& [part, offset] : offsets) addresses_[part] = static_cast<char*>(block_.get()) + offset;
        // CUDA stages pageable memory before it returns, so a tensor need not outlive the call.
        const auto upload = [&](const std::string& part, const Tensor& tensor) {
            copy(addresses_.at(part), tensor.data.get(), tensor.bytes(), cudaMemcpyHostToDevice);
        };
        for (const auto& [input, tensor] : inputs) upload(input, tensor);
        for (const auto& [input, table] : tables) upload("all " + input, table);
    }

    void grow(size_t size) {
        const std::lock_guard lock(whole_gpu);
        for (Step& cached : steps_) {
            cached.graph.reset();
            cached.tried = false;
        }
        block_.reset();
        block_size_ = 0;
        void* block;
        check(cudaMalloc(&block, size));
        block_.reset(block);
        block_size_ = size;
    }

    Step& cached_step(Tensors inputs) {
        for (auto& [input, tensor] : inputs) tensor.data = nullptr;
        const auto found = std::ranges::find_if(
            steps_, [&](const Step& cached) { return std::ranges::equal(cached.inputs, inputs, same_form); });
        if (found != steps_.end()) {
            steps_.splice(steps_.begin(), steps_, found);
            return steps_.front();
        }
        const std::lock_guard lock(whole_gpu);
        if (steps_.size() == cached_shapes) steps_.pop_back();
        Call call = library_->prepare(step, inputs);
        for (const auto& [input, output] : feedback) {
            if (!inputs.contains(input) || !call.outputs.contains(output) ||
                inputs[input].bytes() != call.outputs[output].bytes()) {
                fail_bundle("the bundle is damaged: its step's ", output, " doesn't fit its ", input);
            }
        }
        return steps_.emplace_front(Step{std::move(inputs), std::move(call)});
    }

    Step& start_step(const Tensors& inputs, const Tensors& tables) {
        Step& started = cached_step(inputs);
        place(started.call, inputs, tables);
        if (!started.tried) {
            started.call.enqueue(addresses_);  // a library compiles and allocates on its first run of a shape
            wait();
            if (started.call.capturable()) record(started);
            started.tried = true;
        }
        return started;
    }

    // Where recording fails, the step is enqueued each time, which gives the same picture more slowly.
    void record(Step& started) {
        const std::lock_guard lock(whole_gpu);
        // In the stricter modes, an allocation by the library or by another thread would spoil the recording.
        check(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeRelaxed));
        bool whole = true;
        try {
            evaluate(started);
        } catch (const std::exception&) {
            whole = false;
        }
        cudaGraph_t recorded = nullptr;
        cudaGraphExec_t graph = nullptr;
        if (cudaStreamEndCapture(stream_.get(), &recorded) == cudaSuccess) {
            if (whole && replayable(recorded) && cudaGraphInstantiateWithFlags(&graph, recorded, 0) == cudaSuccess)
                started.graph.reset(graph);
            cudaGraphDestroy(recorded);
        }
        cudaGetLastError();
    }

    void evaluate(Step& started) {
        if (started.graph) return check(cudaGraphLaunch(started.graph.get(), stream_.get()));
        started.call.enqueue(addresses_);
        for (const auto& [input, output] : feedback) {
            copy(addresses_.at(input), addresses_.at(output), started.inputs[input].bytes());
        }
    }

    int index_;
    Owned<cudaStream_t, &cudaStreamDestroy> stream_;
    std::array<Owned<cudaEvent_t, &cudaEventDestroy>, ahead + 1> marks_;
    Owned<void*, &cudaFree> block_;
    size_t block_size_ = 0;
    Addresses addresses_;  // of the call in progress
    std::unique_ptr<Library> library_;
    std::list<Step> steps_;  // the latest first
};

}  // namespace

Card find_card(int index) {
    static std::atomic<pid_t> started_in = 0;
    if (started_in && started_in != getpid()) {
        fail(TSUBU_ERROR_BACKEND, "CUDA was started before this process forked, and can't run in it", after_fork);
    }
    int count = 0;
    check(cudaGetDeviceCount(&count));
    started_in = getpid();
    if (index >= count) fail(TSUBU_ERROR_BACKEND, "there is no GPU ", index, "; choose one below ", count);
    cudaDeviceProp properties;
    check(cudaGetDeviceProperties(&properties, index));
    return {index, properties.name, 10 * properties.major + properties.minor};
}

std::unique_ptr<Backend> open_gpu(const Card& card, const std::string& library, const std::string& precision,
                                  const std::function<std::unique_ptr<Library>(cudaStream_t)>& load) {
    auto backend = std::make_unique<Gpu>(card.index, load);
    backend->library = library;
    backend->precision = precision;
    backend->device = card.name;
    return backend;
}

}  // namespace tsubu::core
