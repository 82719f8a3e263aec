// An empty library that has the name of the runtime on LLVM's main branch between 22 and 23.
// flags: -fno-openmp -Qunused-arguments -Wl,-soname,libomptarget.so.23.0git
int snapshot_name;
