//! The NVIDIA back end of offramp, over the CUDA driver API.
