//! OpenMP's rules for devices: mapping, launch geometry and images.
