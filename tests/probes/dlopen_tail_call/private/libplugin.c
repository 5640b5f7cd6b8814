#include "common.h"

__attribute__((constructor)) static void start(void) { kept = malloc(785833); }
