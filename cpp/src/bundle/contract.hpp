// What each stage takes and gives, and how the loop ties the stages together. docs/bundle.md explains the fields.
#pragma once

#include <array>
#include <optional>

#include "tensor.hpp"

namespace tsubu::core {

class Json;
using Names = std::vector<std::string>;
using Sizes = std::map<std::string, int64_t>;  // of named axes

struct Axis {
    std::string name;  // empty where the size is fixed
    int64_t size = 0;

    bool operator==(const Axis&) const = default;
};

// An input or output of a stage.
struct Port {
    std::vector<Axis> axes;
    Dtype dtype = Dtype::float32;
    std::string indexes;         // the axis whose positions its values are
    std::optional<double> fill;  // for an input that nothing supplies: the value of every element,
    std::string stand_in;        // or the tensor that stands in

    // Its type and shape, with no data. Nothing where an axis has no size.
    std::optional<Tensor> form(const Sizes& sizes) const;
};
using Ports = std::map<std::string, Port>;

struct Stage {
    struct Blend {
        std::string from, to, by;
    };

    std::string name;
    Ports inputs, outputs;
    std::string split;           // a leading axis whose items don't affect each other
    std::optional<Blend> blend;  // how the items' outputs are put together, if not side by side

    // Of the inputs that are among `tensors`.
    Sizes sizes(const Tensors& tensors) const;

    // These refuse a tensor that is missing or not as declared, so that code after them can trust every shape.
    Tensors inputs_from(const Tensors& tensors) const;
    Tensors outputs_from(const Tensors& results, const Tensors& given) const;
};

struct Columns {
    int64_t first, end;
    bool single;  // the tensor then has no axis for them
};

struct Loop {
    std::map<std::string, Columns> columns;
    Names before, body;
    std::map<std::string, std::string> carried, scanned;  // by the input that they feed
    std::string result, progress, estimate;               // the last two may be empty
};

struct Contract {
    std::map<std::string, Stage> stages;
    Loop loop;
    Names needed_stages;  // those of every picture; any other is optional

    bool needs(const std::string& stage) const;
    bool in_body(const std::string& stage) const;
    // Whether the loop makes any use of one of the host's tensors.
    bool takes(const std::string& tensor) const;
    bool can_edit() const { return stages.contains("vae_encoder") && takes("source"); }

    // For the inputs of one of the loop's stages that `tensors` lacks. Any of those stages may give an axis its size.
    void add_defaults(const std::string& stage, Tensors& tensors) const;
};

// From `stages` and `loop`. It leaves out an optional stage that it can't read.
Contract read_contract(const Json& root);

}  // namespace tsubu::core
