/* What tsubu.h promises about pointers, struct sizes, callbacks and lifetimes, from plain C. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tsubu/tsubu.h>

#define EXPECT(fact) ((fact) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, tsubu_last_error()), exit(1)))
#define REFUSED(call, words) EXPECT((call) == TSUBU_ERROR_REQUEST && strstr(tsubu_last_error(), words))

static int callbacks;

static bool reenter(void* user, int32_t done, int32_t total) {
    tsubu_request request = tsubu_default_request();
    tsubu_result* result;
    int32_t ids[TSUBU_MAX_TOKENS];
    size_t length;
    request.prompt = "";
    EXPECT(done == ++callbacks && total == 2);
    REFUSED(tsubu_generate(user, &request, &result), "its own pipeline");
    REFUSED(tsubu_close(user), "its own pipeline");
    EXPECT(tsubu_tokenize(user, "", ids, &length, NULL) == TSUBU_OK && length == 1);
    return true;
}

int main(int argc, char** argv) {
    tsubu_options options = tsubu_default_options();
    tsubu_request request = tsubu_default_request();
    tsubu_pipeline* pipeline = (tsubu_pipeline*)&options;
    tsubu_result* result = (tsubu_result*)&options;
    int32_t ids[TSUBU_MAX_TOKENS];
    const char* png;
    size_t length;
    EXPECT(argc == 2 && *tsubu_last_error() == '\0');

    REFUSED(tsubu_open(NULL, NULL, &pipeline), "bundle must not be NULL");
    EXPECT(pipeline == NULL);
    REFUSED(tsubu_open(argv[1], NULL, NULL), "pipeline must not be NULL");
    options.struct_size = 0;
    REFUSED(tsubu_open(argv[1], &options, &pipeline), "struct_size");
    options = tsubu_default_options();
    options.backend = "cpu";
    EXPECT(tsubu_open(argv[1], &options, &pipeline) == TSUBU_OK);

    REFUSED(tsubu_generate(NULL, &request, &result), "pipeline must not be NULL");
    EXPECT(result == NULL);
    REFUSED(tsubu_generate(pipeline, NULL, &result), "request must not be NULL");
    REFUSED(tsubu_generate(pipeline, &request, NULL), "result must not be NULL");
    REFUSED(tsubu_generate(pipeline, &request, &result), "no prompt");
    request.prompt = "a red fox";
    request.struct_size += 1024;
    REFUSED(tsubu_generate(pipeline, &request, &result), "struct_size");
    request.struct_size = sizeof request - 1;
    REFUSED(tsubu_generate(pipeline, &request, &result), "struct_size");
    request.struct_size = sizeof request;
    request.latents_length = 4;
    REFUSED(tsubu_generate(pipeline, &request, &result), "latents");
    request.latents_length = 0;
    REFUSED(tsubu_tokenize(pipeline, NULL, ids, &length, NULL), "prompt must not be NULL");
    REFUSED(tsubu_tokenize(pipeline, "", NULL, &length, NULL), "ids must not be NULL");
    REFUSED(tsubu_tokenize(pipeline, "", ids, NULL, NULL), "length must not be NULL");
    REFUSED(tsubu_noise(0, NULL, 1), "values must not be NULL");
    EXPECT(!tsubu_pipeline_info(NULL) && !tsubu_result_count(NULL) && !tsubu_result_image(NULL, 0));

    request.negative_prompt = request.sampler = NULL;
    request.steps = 2;
    request.progress = reenter;
    request.user = pipeline;
    EXPECT(tsubu_generate(pipeline, &request, &result) == TSUBU_OK && callbacks == 2);
    EXPECT(tsubu_close(pipeline) == TSUBU_OK && tsubu_close(NULL) == TSUBU_OK);

    EXPECT(tsubu_result_count(result) == 1 && !tsubu_result_image(result, 1));
    EXPECT(strstr(tsubu_result_image(result, 0)->parameters, "a red fox\nNegative prompt: \nSteps: 2, Sampler: Heun"));
    puts(tsubu_result_image(result, 0)->parameters);
    REFUSED(tsubu_result_png(result, 1, &png, &length), "no image 1");
    EXPECT(tsubu_result_png(result, 0, &png, &length) == TSUBU_OK && !memcmp(png, "\x89PNG", 4));
    tsubu_result_free(result);
    tsubu_result_free(NULL);
    puts(tsubu_version());
    return 0;
}
