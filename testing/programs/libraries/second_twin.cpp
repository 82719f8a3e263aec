// A library of shared_definitions.cpp.
#define NUMBER 10
#define STEP second_step
#include "twin.h"
