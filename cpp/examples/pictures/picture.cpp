#include <lcms2.h>
#include <libexif/exif-data.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>

#include "decoders.hpp"

namespace {

using namespace std::literals;

constexpr size_t max_mebibytes = 32;

template <class Handle, class Result>
auto owned(Handle* handle, Result (*release)(Handle*)) {
    return std::unique_ptr<Handle, Result (*)(Handle*)>(handle, release);
}

// It may be a pipe.
std::string read_file(const std::string& path) {
    const auto file = owned(std::fopen(path.c_str(), "rb"), std::fclose);
    std::string content;
    char block[1 << 16];
    while (file && !std::feof(file.get()) && !std::ferror(file.get())) {
        content.append(block, std::fread(block, 1, sizeof block, file.get()));
        if (content.size() > max_mebibytes << 20) {
            throw Refusal("is past the limit of " + std::to_string(max_mebibytes) + " MiB; scale it down, or use JPEG");
        }
    }
    if (!file || std::ferror(file.get())) throw Refusal("can't be read: "s + std::strerror(errno) + "; check the path");
    return content;
}

// By its content, since names often lie.
Stored decoded(std::string_view file) {
    const auto has = [&](size_t at, std::string_view mark) {
        return at < file.size() && file.substr(at, mark.size()) == mark;
    };
    Stored picture;
    if (has(0, "\x89PNG")) {
        decode_png(file, picture);
    } else if (has(0, "\xFF\xD8\xFF")) {
        decode_jpeg(file, picture);
    } else if (has(0, "RIFF") && has(8, "WEBP")) {
        decode_webp(file, picture);
    } else {
        throw Refusal("is not a picture that tsubu-generate reads; save it as PNG, JPEG or WebP");
    }
    return picture;
}

bool is_grey(const Stored& picture) {
    for (auto pixel = picture.levels.begin(); pixel != picture.levels.end(); pixel += 4) {
        if (pixel[0] != pixel[1] || pixel[0] != pixel[2]) return false;
    }
    return !picture.is_cmyk;
}

// Says whether it did. Like a viewer, it passes over a profile that is damaged or for another kind of colours.
bool apply_profile(Stored& picture) {
    const std::string& embedded = picture.colour_profile;
    if (embedded.empty()) return false;
    const auto profile = owned(cmsOpenProfileFromMem(embedded.data(), uint32_t(embedded.size())), cmsCloseProfile);
    if (!profile) return false;
    char name[256] = "";
    cmsGetProfileInfoASCII(profile.get(), cmsInfoDescription, "en", "US", name, sizeof name);
    if (std::strstr(name, "sRGB")) return false;  // its variants would move some levels by one
    const auto srgb = owned(cmsCreate_sRGBProfile(), cmsCloseProfile);
    const bool grey = cmsGetColorSpace(profile.get()) == cmsSigGrayData;
    if (grey && !is_grey(picture)) return false;
    const uint32_t layout = picture.is_cmyk ? TYPE_CMYK_8_REV : grey ? TYPE_GRAY_8 | EXTRA_SH(3) : TYPE_RGBA_8;
    const auto transform = owned(
        cmsCreateTransform(profile.get(), layout, srgb.get(), TYPE_RGBA_8, INTENT_PERCEPTUAL, 0), cmsDeleteTransform);
    if (!transform) return false;
    cmsDoTransform(transform.get(), picture.levels.data(), picture.levels.data(), uint32_t(picture.levels.size() / 4));
    return true;
}

void convert_to_srgb(Stored& picture) {
    const bool converted = apply_profile(picture);
    if (!picture.is_cmyk) return;
    for (auto pixel = picture.levels.begin(); pixel != picture.levels.end(); pixel += 4) {
        for (int ink = 0; ink < 3 && !converted; ++ink) pixel[ink] = uint8_t((pixel[ink] * pixel[3] + 127) / 255);
        pixel[3] = 255;
    }
}

// EXIF's number, where 1 is upright.
int orientation(std::string exif) {
    constexpr auto header = "Exif\0\0"sv;  // libexif needs it, and only JPEG always has it
    if (exif.compare(0, header.size(), header)) exif.insert(0, header);
    const auto tags =
        owned(exif_data_new_from_data(reinterpret_cast<uint8_t*>(exif.data()), unsigned(exif.size())), exif_data_unref);
    if (!tags) throw std::bad_alloc();
    const ExifEntry* entry = exif_content_get_entry(tags->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
    if (!entry || entry->format != EXIF_FORMAT_SHORT || entry->size < 2) return 1;
    return exif_get_short(entry->data, exif_data_get_byte_order(tags.get()));
}

Picture upright(Stored stored) {
    const int turn = orientation(stored.exif);
    if (turn < 2 || turn > 8) return std::move(stored);
    const bool on_its_side = turn >= 5;
    const bool from_right = turn == 2 || turn == 3 || turn == 7 || turn == 8;
    const bool from_bottom = turn == 3 || turn == 4 || turn == 6 || turn == 7;
    const auto [width, height] = stored.size;
    Picture picture{on_its_side ? tsubu_size{height, width} : stored.size, std::vector<uint8_t>(stored.levels.size())};
    uint8_t* out = picture.levels.data();
    for (int32_t y = 0; y < picture.size.height; ++y) {
        for (int32_t x = 0; x < picture.size.width; ++x, out += 4) {
            const int32_t across = on_its_side ? y : x, down = on_its_side ? x : y;
            const uint8_t* row = stored.row(size_t(from_bottom ? height - 1 - down : down));
            std::memcpy(out, row + 4 * (from_right ? width - 1 - across : across), 4);
        }
    }
    return picture;
}

}  // namespace

Picture read_picture(const std::string& path) try {
    Stored stored = decoded(read_file(path));
    convert_to_srgb(stored);
    return upright(std::move(stored));
} catch (const Refusal& refusal) {
    throw std::runtime_error(path + ' ' + refusal.what());
}
