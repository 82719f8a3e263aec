// A library of shared_definitions.cpp.
#define NUMBER 100
#define STEP third_step
#include "twin.h"
