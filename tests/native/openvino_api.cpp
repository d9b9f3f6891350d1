// Compiles only if libtsubu's declarations of OpenVINO's C interface agree with OpenVINO's own headers.
#include <openvino/c/openvino.h>

#include <type_traits>

#include "backends/openvino/c_api.hpp"

using namespace tsubu::core::ov;

template <class T>
struct Theirs : std::type_identity<T> {};
template <class T>
using theirs = typename Theirs<T>::type;
template <class T>
struct Theirs<T*> : std::type_identity<theirs<T>*> {};
template <class T>
struct Theirs<const T> : std::type_identity<const theirs<T>> {};
template <class Result, class... Arguments>
struct Theirs<Result(Arguments...)> : std::type_identity<theirs<Result>(theirs<Arguments>...)> {};

#define HANDLE(ours, other) \
    template <>             \
    struct Theirs<ours> : std::type_identity<other> {}
#define VALUE(ours, other) \
    HANDLE(ours, other);   \
    static_assert(sizeof(ours) == sizeof(other))
#define FIELD(type, ours, other)                                           \
    static_assert(offsetof(type, ours) == offsetof(theirs<type>, other) && \
                  std::is_same_v<theirs<decltype(type::ours)>, decltype(theirs<type>::other)>)
#define FUNCTION(name, type) static_assert(std::is_same_v<theirs<type>, decltype(ov_##name)>);

HANDLE(CoreHandle, ov_core_t);
HANDLE(ModelHandle, ov_model_t);
HANDLE(PortHandle, ov_output_const_port_t);
HANDLE(CompiledHandle, ov_compiled_model_t);
HANDLE(RequestHandle, ov_infer_request_t);
HANDLE(TensorHandle, ov_tensor_t);
VALUE(Status, ov_status_e);
VALUE(ElementType, ov_element_type_e);
VALUE(Version, ov_version_t);
VALUE(Property, ov_property_t);
VALUE(FullShape, ov_shape_t);
VALUE(Range, ov_dimension_t);
VALUE(PartialShape, ov_partial_shape_t);
FIELD(Version, build, buildNumber);
FIELD(Property, key, key);
FIELD(Property, value, value);
FIELD(FullShape, rank, rank);
FIELD(FullShape, sizes, dims);
FIELD(Range, min, min);
FIELD(Range, max, max);
FIELD(PartialShape, rank, rank);
FIELD(PartialShape, sizes, dims);
static_assert(int(Status::ok) == OK && int(Status::unknown_exception) == UNKNOW_EXCEPTION);
static_assert(unsigned(ElementType::f32) == F32 && unsigned(ElementType::i32) == I32);
TSUBU_OPENVINO_FUNCTIONS(FUNCTION)
