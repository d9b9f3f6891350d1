// Reads a manifest's `stages` and `loop`. tsubu_runtime/bundle/contract.py defines their schema.
#include <algorithm>
#include <cmath>
#include <limits>

#include "bundle/contract.hpp"
#include "bundle/json.hpp"

namespace tsubu::core {
namespace {

constexpr int64_t max_axes = 8, max_axis = 1 << 16, max_column = (1 << 10) - 1;

Port read_port(const Json& json) {
    Port port;
    for (const Json& axis : json["axes"].items()) {
        if (axis.is_text() && axis.text().empty()) axis.damaged("it must not be empty");
        port.axes.push_back(axis.is_text() ? Axis{axis.text(), 0} : Axis{"", axis.integer(1, max_axis)});
    }
    if (std::ssize(port.axes) > max_axes) json["axes"].damaged(concat("it has more than ", max_axes));
    if (json.has("dtype") && json["dtype"].text() != "float32") {
        if (json["dtype"].text() != "int32") json["dtype"].damaged("it must be float32 or int32");
        port.dtype = Dtype::int32;
    }
    if (json.has("indexes")) port.indexes = json["indexes"].text();
    if (json.has("default") && json["default"].is_text()) {
        port.stand_in = json["default"].text();
    } else if (json.has("default")) {
        port.fill = json["default"].number();
        const double most = port.dtype == Dtype::int32 ? double(INT32_MAX) : std::numeric_limits<float>::max();
        if (std::abs(*port.fill) > most) json["default"].damaged("it doesn't fit the type");
    }
    return port;
}

Stage read_stage(const std::string& name, const Json& json) {
    Stage stage;
    stage.name = name;
    for (const auto& [input, port] : json["inputs"].members()) stage.inputs[input] = read_port(port);
    for (const auto& [output, port] : json["outputs"].members()) stage.outputs[output] = read_port(port);
    if (json.has("split")) stage.split = json["split"].text();
    const auto leads = [&](const auto& input) { return input.second.axes[0].name == stage.split; };
    if (!stage.split.empty() && std::ranges::none_of(stage.inputs, leads)) {
        json.damaged("it is split along an axis that no input starts with");
    }
    if (json.has("blend")) {
        const Names blend = json["blend"].texts();
        const auto own = [&](const std::string& input) { return stage.inputs.contains(input); };
        if (blend.size() != 3 || !std::ranges::all_of(blend, own)) json.damaged("it blends by an input that it lacks");
        stage.blend = {blend[0], blend[1], blend[2]};
    }
    return stage;
}

Columns read_columns(const Json& json) {
    if (!json.is_list()) return {json.integer(0, max_column), json.integer(0, max_column) + 1, true};
    const auto ends = json.items();
    if (ends.size() != 2) json.damaged("it must be a column, or a range of them");
    const int64_t first = ends[0].integer(0, max_column);
    return {first, ends[1].integer(first + 1, max_column), false};
}

Loop read_loop(const Json& json) {
    Loop loop;
    for (const auto& [name, place] : json["columns"].members()) loop.columns[name] = read_columns(place);
    loop.before = json["before"].texts(true);
    loop.body = json["body"].texts();
    for (const auto& [input, output] : json["carried"].members()) loop.carried[input] = output.text();
    if (json.has("scanned")) {
        for (const auto& [input, table] : json["scanned"].members()) loop.scanned[input] = table.text();
    }
    loop.result = json["result"].text();
    if (json.has("progress")) loop.progress = json["progress"].text();
    if (json.has("estimate")) loop.estimate = json["estimate"].text();
    if (!loop.carried.contains(loop.result) || !(loop.progress.empty() || loop.carried.contains(loop.progress))) {
        json.damaged("its result and its progress must be carried");
    }
    return loop;
}

void check_body(const Contract& contract, const Json& place) {
    Ports inputs, outputs;
    for (const std::string& name : contract.loop.body) {
        for (const auto& [input, port] : contract.stages.at(name).inputs) inputs[input] = port;
        for (const auto& [output, port] : contract.stages.at(name).outputs) outputs[output] = port;
    }
    for (const auto& [input, output] : contract.loop.carried) {
        if (outputs.contains(input) || !inputs.contains(input) || !outputs.contains(output)) {
            place.damaged(concat("the loop can't carry ", output, " into ", input));
        }
        if (inputs[input].axes != outputs[output].axes || inputs[input].dtype != outputs[output].dtype) {
            place.damaged(concat("the loop's ", output, " doesn't fit its ", input));
        }
    }
    if (const Loop& loop = contract.loop; !loop.estimate.empty()) {
        if (!outputs.contains(loop.estimate) || outputs[loop.estimate].axes != inputs[loop.result].axes) {
            place.damaged("the loop's estimate must be an output of its body, with the result's axes");
        }
    }
    for (const auto& [input, table] : contract.loop.scanned) {
        if (outputs.contains(input) || !inputs.contains(input) || contract.loop.carried.contains(input)) {
            place.damaged(concat("the loop can't scan ", table, " into ", input));
        }
    }
}

}  // namespace

Contract read_contract(const Json& root) {
    Contract contract;
    contract.loop = read_loop(root["loop"]);
    for (const Names& stages : {Names{"encoder"}, contract.loop.before, contract.loop.body, Names{"decoder"}}) {
        for (const std::string& name : stages) {
            if (!contract.needs(name)) contract.needed_stages.push_back(name);
        }
    }
    for (const auto& [name, entry] : root["stages"].members()) {
        try {
            contract.stages.emplace(name, read_stage(name, entry));
        } catch (const Failure&) {
            if (contract.needs(name)) throw;
        }
    }
    for (const std::string& name : contract.needed_stages) {
        if (!contract.stages.contains(name)) root.damaged(concat("it doesn't declare the ", name, " stage"));
    }
    check_body(contract, root["loop"]);
    return contract;
}

}  // namespace tsubu::core
