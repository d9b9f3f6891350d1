#include "png.hpp"

#include <png.h>

#include <algorithm>
#include <new>

namespace tsubu::core {
namespace {

// libpng leaves by longjmp, so no frame that it crosses may own anything, and no exception may cross it.
void collect(png_structp png, png_bytep bytes, size_t length) {
    try {
        static_cast<std::string*>(png_get_io_ptr(png))->append(reinterpret_cast<char*>(bytes), length);
        return;
    } catch (const std::bad_alloc&) {
    }
    png_longjmp(png, 1);
}

bool write(png_structp png, png_infop info, const tsubu_image& image, std::string& file) {
    if (setjmp(png_jmpbuf(png))) return false;
    const std::string_view parameters = image.parameters;
    const bool ascii = std::ranges::all_of(parameters, [](unsigned char byte) { return byte < 0x80; });
    png_text chunk{};
    chunk.compression = ascii ? PNG_TEXT_COMPRESSION_NONE : PNG_ITXT_COMPRESSION_NONE;
    chunk.key = const_cast<char*>("parameters");
    chunk.text = const_cast<char*>(image.parameters);

    png_set_write_fn(png, &file, collect, [](png_structp) {});
    png_set_compression_level(png, 1);  // several times faster than the default, and a few percent larger
    png_set_IHDR(png, info, image.size.width, image.size.height, 8, PNG_COLOR_TYPE_RGB, PNG_INTERLACE_NONE,
                 PNG_COMPRESSION_TYPE_DEFAULT, PNG_FILTER_TYPE_DEFAULT);
    png_set_text(png, info, &chunk, 1);
    png_write_info(png, info);
    for (int64_t row = 0; row < image.size.height; ++row) png_write_row(png, image.pixels + row * image.size.width * 3);
    png_write_end(png, nullptr);
    return true;
}

}  // namespace

std::string encode_png(const tsubu_image& image) {
    const auto leave = [](png_structp png, png_const_charp) { png_longjmp(png, 1); };
    const auto stay_quiet = [](png_structp, png_const_charp) {};
    std::string file;
    png_structp png = png_create_write_struct(PNG_LIBPNG_VER_STRING, nullptr, leave, stay_quiet);
    png_infop info = png_create_info_struct(png);
    const bool written = info && write(png, info, image, file);
    png_destroy_write_struct(&png, &info);
    if (!written) throw std::bad_alloc();  // the arguments are valid, which leaves only memory
    return file;
}

}  // namespace tsubu::core
