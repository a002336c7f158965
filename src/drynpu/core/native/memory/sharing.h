// Card memory that other processes map. A sender appends each storage to one file of its own, which state/ipc.py opens.
#pragma once

#include <c10/core/StorageImpl.h>

namespace drynpu {

// Moves the storage's bytes into `file`, unless they are there, and returns their offset. They then stay, and stay
// charged to the sender's card, until one more receiver has come and every receiver has let go. One call at a time.
int64_t send_storage(c10::StorageImpl& storage, int file, int64_t token, bool can_move);

// The bytes that `storage` has now, sent or not, kept even if it is resized or freed.
c10::DataPtr hold_bytes(c10::StorageImpl& storage);

c10::DataPtr receive_memory(int file, int64_t token, int64_t offset, size_t bytes, c10::Device device);

// Frees the sent memory that no process uses any more, and says whether there was any.
bool collect_sent_memory();

} // namespace drynpu
