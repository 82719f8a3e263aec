//! The exports of libomptarget.so.
