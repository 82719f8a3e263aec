// An image that needs AMD's hostexec services.
#define MODE 7
#define EXTRA IN_IMAGE int __needs_host_services;
#include "amd_refused.h"
