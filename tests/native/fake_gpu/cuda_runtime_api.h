// A stand-in for the CUDA runtime. Device memory is heap memory, which ASan watches, and a stream runs nothing until
// it is waited for, so a missing wait or a freed buffer shows. FAKE_GPU_LOG names a file that lists the calls.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <string>

enum cudaError_t { cudaSuccess, cudaErrorMemoryAllocation, cudaErrorStreamCaptureInvalidated };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice };
enum { cudaStreamNonBlocking, cudaEventDisableTiming, cudaStreamCaptureModeRelaxed, cudaHostAllocDefault };

enum cudaGraphNodeType { cudaGraphNodeTypeKernel, cudaGraphNodeTypeHost };

struct cudaDeviceProp {
    const char* name;
    int major, minor;
};

namespace fake {

using Work = std::deque<std::function<void()>>;

inline void note(const char* call) {
    if (const char* path = std::getenv("FAKE_GPU_LOG")) {
        std::FILE* log = std::fopen(path, "a");
        std::fprintf(log, "%s\n", call);
        std::fclose(log);
    }
}

struct Stream {
    Work queued, *recording = nullptr;
    size_t done = 0;

    void add(std::function<void()> work) { (recording ? *recording : queued).push_back(std::move(work)); }
    void run_until(size_t position) {
        if (recording) std::abort();
        for (; done < position; ++done, queued.pop_front()) queued.front()();
    }
};

inline std::map<const char*, size_t> page_locked;

inline bool is_page_locked(const void* address) {
    for (const auto& [start, size] : page_locked) {
        if (address >= start && address < start + size) return true;
    }
    return false;
}

struct Event {
    Stream* stream;
    size_t position;
};

}  // namespace fake

using cudaStream_t = fake::Stream*;
using cudaEvent_t = fake::Event*;
using cudaGraph_t = fake::Work*;
using cudaGraphNode_t = void*;
using cudaGraphExec_t = fake::Work*;

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "a fake error"; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
inline cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int) {
    return *card = {"Fake GPU", 8, 9}, cudaSuccess;
}
inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, int) {
    return *stream = new fake::Stream, cudaSuccess;
}
inline cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, int) { return *event = new fake::Event{}, cudaSuccess; }
inline cudaError_t cudaStreamDestroy(cudaStream_t stream) { return delete stream, cudaSuccess; }
inline cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }
inline cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }
inline cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return delete graph, cudaSuccess; }
inline cudaError_t cudaFree(void* block) { return std::free(block), cudaSuccess; }

inline cudaError_t cudaMalloc(void** block, size_t size) {
    fake::note("allocate");
    *block = std::memset(std::malloc(size), 0xFF, size);  // NaN
    return cudaSuccess;
}

inline cudaError_t cudaHostAlloc(void** memory, size_t size, int) {
    fake::note("allocate");
    *memory = std::memset(std::malloc(size), 0xFF, size);
    return fake::page_locked[static_cast<char*>(*memory)] = size, cudaSuccess;
}

inline cudaError_t cudaFreeHost(void* memory) {
    fake::page_locked.erase(static_cast<char*>(memory));
    return std::free(memory), cudaSuccess;
}

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t stream) {
    // As in CUDA, a copy into pageable memory holds up the host.
    if (kind == cudaMemcpyDeviceToHost) fake::note(fake::is_page_locked(to) ? "watch" : "download");
    if (kind == cudaMemcpyHostToDevice) {
        fake::note("upload");
        stream->add([to, staged = std::string(static_cast<const char*>(from), size)] {
            std::memcpy(to, staged.data(), staged.size());
        });
    } else {
        stream->add([=] { std::memcpy(to, from, size); });
    }
    return cudaSuccess;
}

inline cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    return *event = {stream, stream->done + stream->queued.size()}, cudaSuccess;
}

inline cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    fake::note("wait");
    return event->stream->run_until(event->position), cudaSuccess;
}

inline cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return stream->run_until(stream->done + stream->queued.size()), cudaSuccess;
}

inline cudaError_t cudaStreamBeginCapture(cudaStream_t stream, int) {
    fake::note("record");
    return stream->recording = new fake::Work, cudaSuccess;
}

inline cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
    *graph = stream->recording;
    stream->recording = nullptr;
    if (!std::getenv("FAKE_GPU_SPOILS_GRAPHS")) return cudaSuccess;
    return delete *graph, *graph = nullptr, cudaErrorStreamCaptureInvalidated;
}

inline cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
    return *count = graph->size(), cudaSuccess;
}

inline cudaError_t cudaGraphNodeGetType(cudaGraphNode_t, cudaGraphNodeType* type) {
    return *type = std::getenv("FAKE_GPU_CALLS_BACK") ? cudaGraphNodeTypeHost : cudaGraphNodeTypeKernel, cudaSuccess;
}

inline cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph, int) {
    return *ready = new fake::Work(*graph), cudaSuccess;
}

inline cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
    fake::note("launch");
    for (const auto& work : *graph) stream->add(work);
    return cudaSuccess;
}
