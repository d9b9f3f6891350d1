#include <png.h>

#include <cstdio>

#include "decoders.hpp"

namespace {

struct PngReader {
    explicit PngReader(std::string_view file) : rest(file) {
        if (!info) throw std::bad_alloc();
        png_set_read_fn(png, this, take);
    }
    ~PngReader() { png_destroy_read_struct(&png, &info, nullptr); }

    static void take(png_structp png, png_bytep bytes, size_t length) {
        std::string_view& rest = static_cast<PngReader*>(png_get_io_ptr(png))->rest;
        if (length > rest.size()) png_error(png, "the file is truncated");
        rest.remove_prefix(rest.copy(reinterpret_cast<char*>(bytes), length));
    }

    static void leave(png_structp png, png_const_charp words) {
        std::snprintf(static_cast<char*>(png_get_error_ptr(png)), sizeof cause, "%s", words);
        png_longjmp(png, 1);
    }

    void read(Stored& picture) {
        png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX);  // `make_room` has the limit
        png_read_info(png, info);
        picture.make_room(png_get_image_width(png, info), png_get_image_height(png, info));
        png_set_expand(png);
        // As in Python, deep greys are rounded, and other deep levels keep their high byte.
        png_get_color_type(png, info) == PNG_COLOR_TYPE_GRAY ? png_set_scale_16(png) : png_set_strip_16(png);
        png_set_gray_to_rgb(png);
        png_set_add_alpha(png, 255, PNG_FILLER_AFTER);
        const int passes = png_set_interlace_handling(png);
        png_read_update_info(png, info);
        for (int pass = 0; pass < passes; ++pass) {
            for (size_t y = 0; y < size_t(picture.size.height); ++y) png_read_row(png, picture.row(y), nullptr);
        }
        png_read_end(png, info);

        png_bytep bytes;
        png_uint_32 length;
        png_charp name;
        int compression;
        if (png_get_eXIf_1(png, info, &length, &bytes)) picture.exif.assign(bytes, bytes + length);
        if (png_get_iCCP(png, info, &name, &compression, &bytes, &length)) {
            picture.colour_profile.assign(bytes, bytes + length);
        }
    }

    std::string_view rest;
    char cause[200] = "";
    png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, cause, leave, [](png_structp, png_const_charp) {});
    png_infop info = png_create_info_struct(png);
};

}  // namespace

void decode_png(std::string_view file, Stored& picture) {
    PngReader reader(file);
    if (setjmp(png_jmpbuf(reader.png))) throw Damage(reader.cause);
    reader.read(picture);
}
