// The C++ example of the first release's manual, word for word inside `main`.
#include <iostream>
#include <tsubu/tsubu.hpp>

int main() {
    volatile bool client_has_left = false;

    tsubu::Pipeline pipeline("engines/small");

    tsubu::Request request;
    request.prompt = "a red fox";
    request.size = {640, 384};
    request.seed = 12345;
    request.progress = [&](int done, int total) { return !client_has_left; };  // false cancels

    tsubu::Result result = pipeline.generate(request);  // throws tsubu::Error
    const uint8_t* rgb = result[0].pixels;              // [height, width, 3]
    std::string_view file = result.png(0);              // with the `parameters` text

    std::cout << file;
    return rgb ? 0 : 1;
}
