// A library of shared_definitions.cpp.
#define NUMBER 1
#define STEP first_step
#include "twin.h"
