#include <webp/demux.h>

#include <algorithm>
#include <memory>

#include "decoders.hpp"

namespace {

std::string chunk_of(const WebPDemuxer* chunks, const char* name) {
    WebPChunkIterator found;
    if (!WebPDemuxGetChunk(chunks, name, 1, &found)) return "";
    const WebPData content = found.chunk;  // it points into the file
    WebPDemuxReleaseChunkIterator(&found);
    return {content.bytes, content.bytes + content.size};
}

}  // namespace

// The decoder for animations reads stills too, and gives the first frame.
void decode_webp(std::string_view file, Stored& picture) {
    const WebPData data{reinterpret_cast<const uint8_t*>(file.data()), file.size()};
    int width, height, time;
    if (!WebPGetInfo(data.bytes, data.size, &width, &height)) throw Damage("its header is damaged");
    picture.make_room(uint32_t(width), uint32_t(height));
    const std::unique_ptr<WebPAnimDecoder, void (*)(WebPAnimDecoder*)> decoder(WebPAnimDecoderNew(&data, nullptr),
                                                                               WebPAnimDecoderDelete);
    WebPAnimInfo canvas;
    uint8_t* levels;
    if (!decoder || !WebPAnimDecoderGetInfo(decoder.get(), &canvas) || canvas.canvas_width != uint32_t(width) ||
        canvas.canvas_height != uint32_t(height) || !WebPAnimDecoderGetNext(decoder.get(), &levels, &time)) {
        throw Damage("it is truncated or damaged");
    }
    std::copy_n(levels, picture.levels.size(), picture.levels.begin());
    picture.exif = chunk_of(WebPAnimDecoderGetDemuxer(decoder.get()), "EXIF");
    picture.colour_profile = chunk_of(WebPAnimDecoderGetDemuxer(decoder.get()), "ICCP");
}
