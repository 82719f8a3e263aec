// A cross-team reduction from an early release of ROCm.
#define MODE 8
#define EXTRA
#include "amd_refused.h"
