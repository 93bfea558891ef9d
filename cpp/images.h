// Loads compiled kernels on the GPUs, and unloads those that have fallen out of use.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string_view>

#include "handler.h"

namespace jax_cudnn {

// How many images a device keeps. More stay only while a CUDA graph or a running kernel needs them.
// To know when an image may go costs a microsecond a launch, so the first half of them simply stay for good.
inline std::atomic<size_t> most_images = 512;

// One kernel on one device.
struct Image {
  std::mutex loading;
  Module module;
  CUfunction function = nullptr;  // Null until it is ready.
  bool is_permanent = false;
  Event last_launch;  // Outside a graph.
};

// A cubin or PTX, and how to use it.
struct Code {
  std::string_view digest;
  ffi::Span<const uint8_t> image;
  std::string_view entry;
  bool has_clusters;
};

// `device` must be the current one.
ffi::Error LoadImage(int device, const Code& code, std::shared_ptr<Image>* image);

// Call this after a launch. The image then stays loaded until that has run or, if the stream is being captured, for
// as long as the graph or any copy of it lives.
ffi::Error KeepWhileInUse(CUstream stream, const std::shared_ptr<Image>& image);

size_t CountImages(int device);

}  // namespace jax_cudnn
