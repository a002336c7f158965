// The host's side of the card's memory. A card is larger than many hosts, and Linux kills a process that
// touches more than there is, so writes are checked first and refused with an error that names the host.
#pragma once

#include <c10/core/Allocator.h>

namespace drynpu {

// Set in a shapes-only run. It says whether this thread's kernel writes what it allocates, which few then do.
inline bool (*is_computing)() = nullptr;

inline bool takes_no_memory() {
  return is_computing && !is_computing();
}

// Uninitialised memory. A large request takes address space only, so that `empty` can fill the card.
c10::DataPtr reserve_host_memory(c10::Allocator& cpu_allocator, size_t bytes);

// Whether `bytes` can be written. With `start`, the pages there that are already resident cost nothing.
bool host_can_hold(size_t bytes, const void* start = nullptr);

[[noreturn]] void host_out_of_memory(size_t bytes);

// Returns the C heap's free pages to the operating system.
void trim_host_heap();

} // namespace drynpu
