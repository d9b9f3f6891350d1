// The part of OpenVINO's C interface that the back end calls. It is declared here so that a build needs only the
// libraries, and one libtsubu can load any release. tests/native/openvino_api.cpp holds it against OpenVINO's headers.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tsubu::core::ov {

struct CoreHandle;
struct ModelHandle;
struct PortHandle;
struct CompiledHandle;
struct RequestHandle;
struct TensorHandle;

enum class Status : int { ok = 0, unknown_exception = -17 };
enum class ElementType : unsigned { f32 = 4, i32 = 9 };

struct Version {
    const char *build, *description;
};

struct Property {
    const char* key;
    const void* value;
};

struct FullShape {
    int64_t rank, *sizes;
};

struct Range {
    int64_t min, max;
};

struct PartialShape {
    Range rank, *sizes;
};

// Each is exported with `ov_` in front.
// clang-format off
#define TSUBU_OPENVINO_FUNCTIONS(F) \
    F(get_openvino_version, Status(Version*)) \
    F(version_free, void(Version*)) \
    F(get_last_err_msg, const char*()) \
    F(free, void(const char*)) \
    F(core_create, Status(CoreHandle**)) \
    F(core_free, void(CoreHandle*)) \
    F(core_get_property, Status(const CoreHandle*, const char*, const char*, char**)) \
    F(core_read_model_from_memory_buffer, \
      Status(const CoreHandle*, const char*, size_t, const TensorHandle*, ModelHandle**)) \
    F(core_set_properties, Status(const CoreHandle*, const char*, size_t, const Property*)) \
    F(core_compile_model_props, \
      Status(const CoreHandle*, const ModelHandle*, const char*, size_t, const Property*, CompiledHandle**)) \
    F(core_import_model, Status(const CoreHandle*, const char*, size_t, const char*, CompiledHandle**)) \
    F(model_const_input_by_name, Status(const ModelHandle*, const char*, PortHandle**)) \
    F(model_reshape, Status(const ModelHandle*, const char**, const PartialShape*, size_t)) \
    F(model_free, void(ModelHandle*)) \
    F(port_get_partial_shape, Status(const PortHandle*, PartialShape*)) \
    F(output_const_port_free, void(PortHandle*)) \
    F(partial_shape_free, void(PartialShape*)) \
    F(compiled_model_create_infer_request, Status(const CompiledHandle*, RequestHandle**)) \
    F(compiled_model_export_model, Status(const CompiledHandle*, const char*)) \
    F(compiled_model_free, void(CompiledHandle*)) \
    F(infer_request_get_tensor, Status(const RequestHandle*, const char*, TensorHandle**)) \
    F(infer_request_start_async, Status(RequestHandle*)) \
    F(infer_request_wait, Status(RequestHandle*)) \
    F(infer_request_free, void(RequestHandle*)) \
    F(tensor_get_element_type, Status(const TensorHandle*, ElementType*)) \
    F(tensor_get_shape, Status(const TensorHandle*, FullShape*)) \
    F(tensor_set_shape, Status(TensorHandle*, FullShape)) \
    F(tensor_data, Status(const TensorHandle*, void**)) \
    F(tensor_free, void(TensorHandle*)) \
    F(shape_free, Status(FullShape*))
// clang-format on

}  // namespace tsubu::core::ov
