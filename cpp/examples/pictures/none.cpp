// Takes the place of the other sources in a build without their libraries.
#include <stdexcept>

#include "picture.hpp"

Picture read_picture(const std::string&) {
    throw std::runtime_error("this tsubu-generate reads no pictures; build it with -DTSUBU_PICTURE_FILES=ON");
}
