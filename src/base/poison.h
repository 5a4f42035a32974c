/* Tells AddressSanitizer which bytes of an allocation must not be touched. Otherwise nothing. */
#ifndef BALUN_BASE_POISON_H
#define BALUN_BASE_POISON_H

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
enum { CHECKS_ADDRESSES = 1 };
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes) ((void)(start), (void)(bytes))
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes) ((void)(start), (void)(bytes))
enum { CHECKS_ADDRESSES = 0 };
#endif

#endif
