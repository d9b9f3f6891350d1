#include <csetjmp>
#include <cstdio>
#include <cstdlib>
#include <memory>

// These need <cstdio>, and the second needs the first.
#include <jpeglib.h>

#include <jerror.h>

#include "decoders.hpp"

namespace {

constexpr int exif_marker = JPEG_APP0 + 1, profile_marker = JPEG_APP0 + 2;

struct JpegReader {
    JpegReader() {
        jpeg.err = jpeg_std_error(&errors);
        jpeg.client_data = this;
        errors.error_exit = leave;
        errors.emit_message = warn;
    }
    ~JpegReader() { jpeg_destroy_decompress(&jpeg); }

    static void leave(j_common_ptr jpeg) {
        auto& reader = *static_cast<JpegReader*>(jpeg->client_data);
        jpeg->err->format_message(jpeg, reader.cause);
        std::longjmp(reader.start, 1);
    }

    // After these, libjpeg would make pixels up. Its other warnings are about quirks that cameras have.
    static void warn(j_common_ptr jpeg, int) {
        for (const int code : {JWRN_JPEG_EOF, JWRN_HIT_MARKER, JWRN_HUFF_BAD_CODE, JWRN_MUST_RESYNC}) {
            if (jpeg->err->msg_code == code) leave(jpeg);
        }
    }

    void read(std::string_view file, Stored& picture) {
        jpeg_create_decompress(&jpeg);
        jpeg_mem_src(&jpeg, reinterpret_cast<const uint8_t*>(file.data()), file.size());
        for (const int marker : {exif_marker, profile_marker}) jpeg_save_markers(&jpeg, marker, 0xFFFF);
        jpeg_read_header(&jpeg, TRUE);
        picture.make_room(jpeg.image_width, jpeg.image_height);
        read_metadata(picture);
        picture.is_cmyk = jpeg.out_color_space == JCS_CMYK;
        if (!picture.is_cmyk) jpeg.out_color_space = JCS_EXT_RGBA;
        jpeg_start_decompress(&jpeg);
        while (jpeg.output_scanline < jpeg.output_height) {
            JSAMPROW row = picture.row(jpeg.output_scanline);
            jpeg_read_scanlines(&jpeg, &row, 1);
        }
    }

    void read_metadata(Stored& picture) {
        for (auto marker = jpeg.marker_list; marker && picture.exif.empty(); marker = marker->next) {
            const std::string_view content(reinterpret_cast<char*>(marker->data), marker->data_length);
            if (marker->marker == exif_marker && content.substr(0, 4) == "Exif") picture.exif = content;
        }
        JOCTET* profile;
        unsigned length;
        if (!jpeg_read_icc_profile(&jpeg, &profile, &length)) return;
        const std::unique_ptr<void, void (*)(void*)> held(profile, std::free);
        picture.colour_profile.assign(profile, profile + length);
    }

    jpeg_decompress_struct jpeg{};
    jpeg_error_mgr errors{};
    std::jmp_buf start;
    char cause[JMSG_LENGTH_MAX] = "";
};

}  // namespace

void decode_jpeg(std::string_view file, Stored& picture) {
    JpegReader reader;
    if (setjmp(reader.start)) throw Damage(reader.cause);
    reader.read(file, picture);
}
