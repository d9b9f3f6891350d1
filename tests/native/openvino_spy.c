/* Stands in front of OpenVINO's C library. It lists some calls in the file OPENVINO_SPY_LOG, and fails a run when the
 * file OPENVINO_SPY_FAIL holds the name of one of its inputs. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <openvino/c/openvino.h>
#include <stdio.h>
#include <stdlib.h>

#define REAL(name) ((__typeof__(&name))dlsym(dlopen(REAL_LIBRARY, RTLD_NOW), #name))

static ov_infer_request_t* spoilt[8];

static void note(const char* key, const char* value) {
    FILE* log = fopen(getenv("OPENVINO_SPY_LOG"), "a");
    fprintf(log, "%s%s%s\n", key, value ? "=" : "", value ? value : "");
    fclose(log);
}

static int place_of(const ov_infer_request_t* request) {
    for (int at = 0; at < 8; ++at) {
        if (spoilt[at] == request) return at;
    }
    return -1;
}

static bool must_fail(ov_infer_request_t* request) {
    char input[64] = "";
    ov_tensor_t* tensor;
    FILE* order = fopen(getenv("OPENVINO_SPY_FAIL"), "r");
    if (!order) return false;
    const bool named = fgets(input, sizeof input, order);
    fclose(order);
    if (!named || REAL(ov_infer_request_get_tensor)(request, input, &tensor) != OK) return false;
    REAL(ov_tensor_free)(tensor);
    return true;
}

ov_status_e ov_core_set_properties(const ov_core_t* core, const char* device, size_t count, const ov_property_t* all) {
    note("settings", NULL);
    for (size_t at = 0; at < count; ++at) note(all[at].key, all[at].value);
    return REAL(ov_core_set_properties)(core, device, count, all);
}

ov_status_e ov_core_compile_model_props(const ov_core_t* core, const ov_model_t* model, const char* device,
                                        size_t count, const ov_property_t* all, ov_compiled_model_t** compiled) {
    note("compile", NULL);
    return REAL(ov_core_compile_model_props)(core, model, device, count, all, compiled);
}

ov_status_e ov_infer_request_wait(ov_infer_request_t* request) {
    const ov_status_e status = REAL(ov_infer_request_wait)(request);
    if (place_of(request) >= 0) abort();
    if (!must_fail(request)) return status;
    spoilt[place_of(NULL)] = request;
    return UNKNOW_EXCEPTION;
}

void ov_infer_request_free(ov_infer_request_t* request) {
    if (place_of(request) >= 0) spoilt[place_of(request)] = NULL;
    REAL(ov_infer_request_free)(request);
}
