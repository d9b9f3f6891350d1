/* The C example of the first release, word for word inside `main`. */
#include <stdio.h>
#include <tsubu/tsubu.h>

static void show(const uint8_t* pixels) { fwrite(pixels, 3, 128 * 128, stdout); }

int main(void) {
    tsubu_pipeline* pipeline;
    tsubu_result* result;
    tsubu_request request = tsubu_default_request();
    request.prompt = "a red fox";
    if (tsubu_open("engines/small", NULL, &pipeline) || tsubu_generate(pipeline, &request, &result))
        return fprintf(stderr, "%s\n", tsubu_last_error());
    show(tsubu_result_image(result, 0)->pixels);
    tsubu_result_free(result);
    tsubu_close(pipeline);
    return 0;
}
