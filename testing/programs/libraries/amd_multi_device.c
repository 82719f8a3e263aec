// A kernel of AMD's that is to be split between devices.
#define MODE 7
#define EXTRA IN_IMAGE const uint8_t refused_multi_device = 1;
#include "amd_refused.h"
