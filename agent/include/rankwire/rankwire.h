/* The whole C API. */
#ifndef RANKWIRE_RANKWIRE_H
#define RANKWIRE_RANKWIRE_H

#include <rankwire/agent.h>  // IWYU pragma: export

#endif
