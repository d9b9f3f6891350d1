#include "backends/openvino/weights.hpp"

#include <charconv>

namespace tsubu::core::ov {
namespace {

// ONNX Runtime's convention, which OpenVINO follows: at this location, the offset is an address.
constexpr auto in_memory = "*/_ORT_MEM_ADDR_/*";
constexpr int max_depth = 64;

// The numbers of the fields in onnx.proto that lead to a tensor.
enum class Message { model, function, graph, node, attribute, sparse_tensor, tensor };
const std::map<std::pair<Message, uint64_t>, Message> paths_to_tensors{
    {{Message::model, 7}, Message::graph},          {{Message::model, 25}, Message::function},
    {{Message::function, 7}, Message::node},        {{Message::graph, 1}, Message::node},
    {{Message::graph, 5}, Message::tensor},         {{Message::graph, 15}, Message::sparse_tensor},
    {{Message::node, 5}, Message::attribute},       {{Message::attribute, 5}, Message::tensor},
    {{Message::attribute, 6}, Message::graph},      {{Message::attribute, 10}, Message::tensor},
    {{Message::attribute, 11}, Message::graph},     {{Message::attribute, 22}, Message::sparse_tensor},
    {{Message::sparse_tensor, 1}, Message::tensor}, {{Message::sparse_tensor, 2}, Message::tensor}};
constexpr uint64_t external_data_field = 13, key_field = 1, value_field = 2;

// Protocol Buffers' wire format.
enum WireType { varint = 0, fixed64 = 1, delimited = 2, fixed32 = 5 };

struct Field {
    uint64_t number;
    std::optional<std::string_view> body;  // of a string or a message
    std::string_view whole;
};

std::string encoded(uint64_t number) {
    std::string bytes;
    for (; number >= 0x80; number >>= 7) bytes += char(number | 0x80);
    return bytes += char(number);
}

std::string delimited_field(uint64_t number, const std::string& body) {
    return encoded(number << 3 | delimited) + encoded(body.size()) + body;
}

class Rewriter {
public:
    Rewriter(const StageContents& contents, const std::string& name) : contents_(contents), name_(name) {}

    std::string rewritten(Message kind, std::string_view bytes, int depth = 0) const {
        if (depth > max_depth) damaged("it is nested too deeply");
        std::string result;
        std::map<std::string, std::string> place;
        for (const Field& field : fields(bytes)) {
            const auto inner = paths_to_tensors.find({kind, field.number});
            if (field.body && inner != paths_to_tensors.end()) {
                result += delimited_field(field.number, rewritten(inner->second, *field.body, depth + 1));
            } else if (field.body && kind == Message::tensor && field.number == external_data_field) {
                std::map<uint64_t, std::string> entry;
                for (const Field& part : fields(*field.body)) entry[part.number] = part.body.value_or("");
                place[entry[key_field]] = entry[value_field];
            } else {
                result += field.whole;
            }
        }
        return place.empty() ? result : result + address_of(place);
    }

private:
    [[noreturn]] void damaged(const char* problem) const { fail_bundle(name_, " is damaged: ", problem); }

    std::string address_of(std::map<std::string, std::string> place) const {
        const auto file = contents_.others.find(place["location"]);
        if (file == contents_.others.end()) damaged("it refers to a file that the manifest doesn't list for it");
        const auto& [data, size] = file->second;
        const uint64_t offset = place.contains("offset") ? number(place["offset"], size) : 0;
        const uint64_t length = place.contains("length") ? number(place["length"], size - offset) : size - offset;
        const auto entry = [](const std::string& key, const std::string& value) {
            return delimited_field(external_data_field,
                                   delimited_field(key_field, key) + delimited_field(value_field, value));
        };
        const uintptr_t address = length ? reinterpret_cast<uintptr_t>(data.get() + offset) : 0;
        return entry("location", in_memory) + entry("offset", std::to_string(address)) +
               entry("length", std::to_string(length));
    }

    uint64_t number(const std::string& text, uint64_t most) const {
        uint64_t value = 0;
        const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
        if (error != std::errc() || value > most) damaged("a weight lies outside its file");
        return value;
    }

    std::vector<Field> fields(std::string_view bytes) const {
        std::vector<Field> found;
        while (!bytes.empty()) {
            const char* start = bytes.data();
            const uint64_t tag = take_number(bytes);
            std::optional<std::string_view> body;
            switch (tag & 7) {
                case varint:
                    take_number(bytes);
                    break;
                case fixed64:
                    take(bytes, 8);
                    break;
                case fixed32:
                    take(bytes, 4);
                    break;
                case delimited:
                    body = take(bytes, take_number(bytes));
                    break;
                default:
                    damaged("it is no ONNX graph");
            }
            found.push_back({tag >> 3, body, {start, bytes.data()}});
        }
        return found;
    }

    std::string_view take(std::string_view& bytes, uint64_t count) const {
        if (count > bytes.size()) damaged("it is no ONNX graph");
        const std::string_view taken = bytes.substr(0, count);
        bytes.remove_prefix(count);
        return taken;
    }

    uint64_t take_number(std::string_view& bytes) const {
        uint64_t value = 0;
        for (int shift = 0; shift < 64; shift += 7) {
            const auto byte = uint8_t(take(bytes, 1)[0]);
            value |= uint64_t(byte & 0x7F) << shift;
            if (byte < 0x80) return value;
        }
        damaged("it is no ONNX graph");
    }

    const StageContents& contents_;
    const std::string& name_;
};

}  // namespace

std::string with_weights_in_memory(const StageContents& contents, const std::string& name) {
    return Rewriter(contents, name).rewritten(Message::model, {contents.main.data.get(), contents.main.size});
}

}  // namespace tsubu::core::ov
