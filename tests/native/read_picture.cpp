// Writes what tsubu-generate's reader makes of a file: the size and the RGBA levels, or its refusal.
#include <iostream>

#include "picture.hpp"

int main(int, char** argv) try {
    const Picture picture = read_picture(argv[1]);
    std::cout.write(reinterpret_cast<const char*>(&picture.size), sizeof picture.size);
    std::cout.write(reinterpret_cast<const char*>(picture.levels.data()), std::streamsize(picture.levels.size()));
} catch (const std::exception& error) {
    std::cerr << error.what();
    return 2;
}
