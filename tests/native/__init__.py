"""The extension, NVRTC, its cache and the launch of a kernel."""
