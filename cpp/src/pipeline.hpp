// What the C API's two handles hold.
#pragma once

#include <unistd.h>

#include <atomic>
#include <deque>
#include <mutex>
#include <thread>

#include "sampling/stages.hpp"

struct tsubu_result {
    struct Picture {
        std::vector<uint8_t> pixels;
        std::string parameters, png;
        tsubu_image image;  // points into the above
    };
    std::deque<Picture> pictures;
    std::mutex encoding;
};

struct tsubu_pipeline {
    tsubu_pipeline(const char* folder, const tsubu_options& options);

    std::unique_ptr<tsubu_result> generate(const tsubu_request& request);
    tsubu_pixels preview(size_t image);
    void refuse_own_callback() const;
    // Whether it was opened before this process forked. It must then be neither run nor destroyed.
    bool inherited() const { return process_ != getpid(); }

    tsubu::core::Bundle bundle;
    const tsubu::core::Manifest& manifest = bundle.manifest;
    const tsubu::core::Tokenizer tokenizer;
    tsubu_info info;

private:
    void prepare_to_edit();

    const pid_t process_ = getpid();
    std::string skipped_;
    std::unique_ptr<tsubu::core::Backend> backend_;
    tsubu::core::Stages stages_;
    std::mutex turn_;
    std::atomic<std::thread::id> holder_;
    bool ready_to_edit_ = false;
    // These two mean something only while a callback runs.
    const tsubu::core::Previewer* previewer_ = nullptr;
    std::map<size_t, std::optional<tsubu::core::Raster>> previews_;
    std::string fingerprint_;
    std::vector<tsubu_size> sizes_;
    std::vector<const char*> samplers_;
};
