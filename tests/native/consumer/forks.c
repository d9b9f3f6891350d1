/* A forked child is refused its parent's pipeline, closes it, opens its own and exits. The parent carries on. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <tsubu/tsubu.h>
#include <unistd.h>

static void generate(const char* who, tsubu_pipeline* pipeline) {
    tsubu_request request = tsubu_default_request();
    tsubu_result* result;
    tsubu_status status;
    request.prompt = "a red fox";
    request.steps = 2;
    status = tsubu_generate(pipeline, &request, &result);
    printf("%s: %d %s\n", who, status, status ? tsubu_last_error() : "made");
    fflush(stdout);
    tsubu_result_free(result);
}

int main(int argc, char** argv) {
    tsubu_pipeline* pipeline;
    tsubu_options options = tsubu_default_options();
    int status;
    if (argc != 3) return 1;
    options.backend = argv[2];
    if (tsubu_open(argv[1], &options, &pipeline)) return 1;
    generate("parent", pipeline);
    if (fork() == 0) {
        alarm(60);
        generate("inherited", pipeline);
        if (tsubu_close(pipeline) || tsubu_open(argv[1], NULL, &pipeline)) exit(1);
        printf("skipped: %s\n", tsubu_pipeline_info(pipeline)->skipped);
        generate("own", pipeline);
        exit((int)tsubu_close(pipeline));
    }
    if (wait(&status) < 0 || status) return 1;
    generate("parent", pipeline);
    return (int)tsubu_close(pipeline);
}
