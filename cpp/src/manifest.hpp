// What the library needs of `manifest.json`. tsubu_runtime/bundle/manifest.py defines the schema.
#pragma once

#include <tsubu/tsubu.h>

#include <array>
#include <filesystem>

#include "framing.hpp"
#include "tensor.hpp"

namespace tsubu::core {

inline constexpr int patch = 32;  // pixels on each side of one DiT token

enum Stage { encoder, conditioner, step, decoder };
inline constexpr std::array stage_names{"encoder", "conditioner", "step", "decoder"};

struct File {
    uint64_t size;
    std::string xxh3;
};

// Known to lie inside its file, at an aligned offset.
struct Table {
    std::string file;
    uint64_t offset;
    Dtype dtype;
    Shape shape;
};

struct Sampler {
    std::string name, label;
    Table rows, starts;
};

struct Bucket {
    tsubu_size size;
    Table cos, sin;
};

struct Limits {
    int64_t max_batch, min_steps, max_steps, max_prompt_characters, max_images, max_original_side;
    double max_guidance;
};

struct Engine {
    std::string library, version, gpu_arch;
};

struct Target {
    std::string backend, precision;
    std::array<std::vector<std::string>, stage_names.size()> stages;  // the file to load, then those it refers to
    Engine engine;
    std::vector<std::string> verified_on;
};

struct Probe {
    Stage stage;
    std::string label;
    std::map<std::string, Table> inputs, outputs;
    std::map<std::string, std::map<std::string, double>> limits;  // by precision, then by output
};

// One picture's way from its text to the sampler's final state, in FP32 PyTorch.
struct StoredCall {
    std::string prompt, negative_prompt, sampler;
    tsubu_size size, original_size;
    int32_t crop_left, steps;
    double guidance;
    uint64_t seed;
    Table patches;
    std::map<std::string, double> limits;  // by precision
};

struct Manifest {
    std::string model_name, model_hash, tokenizer;
    std::string checksum;  // of its file
    Limits limits;
    int32_t eos_id;
    Table embeddings, empty_hidden, boundary_mean;
    std::vector<Bucket> buckets;
    std::vector<Sampler> samplers;
    std::vector<Target> targets;
    SizeRounding size_rounding = SizeRounding::float64;
    std::vector<Probe> probes;
    std::vector<StoredCall> calls;
    std::map<std::string, File> files;
};

Manifest read_manifest(const std::filesystem::path& folder);

}  // namespace tsubu::core
